#pragma once

#include <ATen/core/Tensor.h>
#include <torch/optim/optimizer.h>

#include <vector>

namespace shoal::fsdp {

/// Throws std::invalid_argument unless the optimizer is known to step each parameter on its own.
void check_steps_in_parts(const torch::optim::Optimizer& optimizer);
/// Steps those of `parameters` that the optimizer has, and drops their gradients.
void step_part(torch::optim::Optimizer& optimizer, const std::vector<at::Tensor>& parameters);

}  // namespace shoal::fsdp
