#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <unordered_set>
#include <vector>

#include "fsdp/nn/model_shards.hpp"
#include "fsdp/unit/model_adapter.hpp"

namespace shoal::fsdp {

/// The root unit's adapter. As a backward ends, it gives zeros to the parts of parameters that only other ranks used.
class PartUsage final : public ModelAdapter {
 public:
  PartUsage(std::span<const ModelShard> shards, const Mesh& mesh, c10::Device device);

  /// Their gradients were dropped after a step inside this backward.
  void note_stepped(const std::vector<at::Tensor>& shards);
  void forget_stepped() { stepped_.clear(); }
  void backward_ends() override;

 private:
  struct Member {
    at::Tensor shard;
    const UnitControls* controls = nullptr;
    bool has_replicas = false;
  };
  struct Axis {
    Group group;
    std::vector<Member> parts;
  };

  c10::Device device_;
  std::vector<Axis> axes_;
  std::unordered_set<const c10::TensorImpl*> stepped_;
};

}  // namespace shoal::fsdp
