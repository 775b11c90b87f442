#pragma once

#include <ATen/core/Tensor.h>
#include <torch/optim/adamw.h>

namespace shoal {

/// torch::optim::AdamW, with the same options and state, that steps in one pass over memory through ATen's fused
/// kernel. Where that kernel does not apply, the step is the stock one.
class AdamW : public torch::optim::AdamW {
 public:
  using torch::optim::AdamW::AdamW;

  at::Tensor step(LossClosure closure = nullptr) override;
};

}  // namespace shoal
