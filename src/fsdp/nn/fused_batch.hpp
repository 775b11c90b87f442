#pragma once

#include <ATen/core/Tensor.h>
#include <torch/optim/optimizer.h>

#include <cstdint>
#include <vector>

namespace shoal::fsdp {

struct AdamSettings {
  double lr = 0;
  double beta1 = 0;
  double beta2 = 0;
  double weight_decay = 0;
  double eps = 0;
  bool maximize = false;
  /// Counting this one.
  std::int64_t step = 0;

  bool operator==(const AdamSettings&) const = default;
};

/// The arguments of one call of the fused kernel: tensors of one device and dtype.
struct FusedBatch {
  AdamSettings settings;
  std::vector<at::Tensor> parameters;
  std::vector<at::Tensor> gradients;
  std::vector<at::Tensor> averages;
  std::vector<at::Tensor> squares;
  /// Empty without AMSGrad.
  std::vector<at::Tensor> maxima;
};

bool fits_fused_kernel(const torch::optim::Optimizer& adamw);
/// The first half of a step: makes the state that is missing, and counts the step in it.
std::vector<FusedBatch> begin_step(torch::optim::Optimizer& adamw);
void step_batch(const FusedBatch& batch);

}  // namespace shoal::fsdp
