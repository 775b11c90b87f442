#include "fsdp/gradients/loss_scale.hpp"

#include <ATen/ops/_amp_foreach_non_finite_check_and_unscale.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>

#include "fsdp/runtime/agreement.hpp"
#include "fsdp/runtime/tensors.hpp"

namespace shoal::fsdp {

void unscale_gradients(const std::vector<at::Tensor>& gradients, const at::Tensor& factor, const at::Tensor& overflowed,
                       const std::vector<Group>& groups, c10::Device device) {
  const PlainOps plain;
  const auto note = [&](const at::Tensor& found) { overflowed.copy_(overflowed.maximum(found.to(overflowed))); };
  // The fused kernel takes tensors of one device and dtype.
  std::vector<std::vector<at::Tensor>> batches;
  for (const at::Tensor& gradient : gradients) {
    const at::Tensor values = gradient.is_sparse() ? gradient._values() : gradient;
    const c10::ScalarType dtype = values.scalar_type();
    if (!(values.is_cpu() || values.is_cuda()) || (dtype != c10::kFloat && dtype != c10::kHalf)) {
      note(values.mul_(factor.reshape({}).to(values.device())).isfinite().all().logical_not());
      continue;
    }
    const auto batch = std::ranges::find_if(batches, [&](const std::vector<at::Tensor>& others) {
      return others.front().device() == values.device() && others.front().scalar_type() == dtype;
    });
    (batch == batches.end() ? batches.emplace_back() : *batch).push_back(values);
  }
  for (const std::vector<at::Tensor>& batch : batches) {
    at::Tensor found = at::zeros_like(overflowed, batch.front().device());
    at::_amp_foreach_non_finite_check_and_unscale_(batch, found, factor.to(found.device()));
    note(found);
  }
  maximum_over(groups, device, "look for gradients that overflowed", overflowed);
}

}  // namespace shoal::fsdp
