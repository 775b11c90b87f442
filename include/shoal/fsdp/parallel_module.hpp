#pragma once

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

#include <string>
#include <utility>
#include <vector>

#include "shoal/fsdp/mesh.hpp"

namespace shoal {

/// The base of a module that divides its work among ranks, such as a tensor-parallel layer or a layer of experts.
///
/// Its forward computes on plain tensors, and communicates through shoal/fsdp/collectives.hpp. What it declares here
/// tells fully_shard how to reduce the gradients, and lets clipping, optimizers and checkpoints see whole parameters.
class ParallelModule : public torch::nn::Module {
 public:
  struct Part {
    at::Tensor tensor;
    TensorSpec spec;
    /// What it was cut from.
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> whole;
  };

  struct Declarations {
    std::vector<Part> parts;
    std::vector<std::pair<at::Tensor, MeshAxis>> partial_gradients;
    std::vector<MeshAxis> same_data;
  };

  const Declarations& declarations() const { return declarations_; }

 protected:
  /// Registers a copy of this rank's part of `whole` as a parameter, with the same requires_grad, and returns it.
  /// `whole` may be on the meta device. Several axes must stand in the order of the model's mesh.
  ///
  /// If the ranks along an axis see different data, as those that hold experts do, the part's gradient is taken to be
  /// the sum over all their losses, which is what all_to_all brings back.
  at::Tensor register_part(const std::string& name, const at::Tensor& whole, const std::vector<MeshAxis>& axes,
                           const std::vector<Placement>& placements);
  /// Says that the ranks along `axis` apply their copies of `parameters` to different parts of one batch, as they do a
  /// norm's under sequence parallelism. The sharded model then adds up their gradients.
  void sum_gradients(const std::vector<at::Tensor>& parameters, const MeshAxis& axis);
  /// Says that the ranks along `axis` work on one batch, so that fully_shard refuses to take it for a data axis.
  void expect_same_data(const MeshAxis& axis);

 private:
  Declarations declarations_;
};

}  // namespace shoal
