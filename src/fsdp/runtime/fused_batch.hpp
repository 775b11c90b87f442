#pragma once

#include <ATen/core/Tensor.h>

#include <array>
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

  /// In the kernel's order.
  static constexpr std::array kLists{&FusedBatch::parameters, &FusedBatch::gradients, &FusedBatch::averages,
                                     &FusedBatch::squares, &FusedBatch::maxima};
};

void step_batch(const FusedBatch& batch);

}  // namespace shoal::fsdp
