#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "shoal/backend/group.hpp"

namespace shoal::fsdp {

/// Multiplies this rank's `gradients`, which may be sparse and on any device, by `factor`. Sets `overflowed` to 1 if
/// any of them is not finite on any rank of `groups`, which work on `device`. Both are float tensors of one element,
/// and the host waits for neither.
void unscale_gradients(const std::vector<at::Tensor>& gradients, const at::Tensor& factor, const at::Tensor& overflowed,
                       const std::vector<Group>& groups, c10::Device device);

}  // namespace shoal::fsdp
