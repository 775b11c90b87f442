#include "shoal/fsdp/adamw.hpp"

#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <map>
#include <memory>
#include <tuple>
#include <utility>

#include "fsdp/runtime/fused_batch.hpp"

namespace shoal {
namespace {

using fsdp::FusedBatch;
using torch::optim::AdamWOptions;
using torch::optim::AdamWParamState;

bool is_fusable(const at::Tensor& parameter) {
  const at::Tensor& gradient = parameter.grad();
  if (!gradient.defined()) return true;
  return (parameter.is_cpu() || parameter.is_cuda()) && parameter.is_floating_point() &&
         gradient.layout() == c10::kStrided && gradient.dtype() == parameter.dtype() && parameter.is_contiguous() &&
         gradient.is_contiguous();
}

std::unique_ptr<AdamWParamState> first_state(const at::Tensor& parameter, const AdamWOptions& options) {
  auto state = std::make_unique<AdamWParamState>();
  state->exp_avg(at::zeros_like(parameter));
  state->exp_avg_sq(at::zeros_like(parameter));
  if (options.amsgrad()) state->max_exp_avg_sq(at::zeros_like(parameter));
  return state;
}

bool fits_fused_kernel(const torch::optim::Optimizer& adamw) {
  const auto fits = [](const auto& group) { return std::ranges::all_of(group.params(), is_fusable); };
  return std::ranges::all_of(adamw.param_groups(), fits);
}

/// Makes the state that is missing, and counts the step in it.
std::vector<FusedBatch> begin_step(torch::optim::Optimizer& adamw) {
  const c10::NoGradGuard no_grad;
  std::vector<FusedBatch> all;
  for (const auto& group : adamw.param_groups()) {
    const auto& options = dynamic_cast<const AdamWOptions&>(group.options());
    const auto [beta1, beta2] = options.betas();
    std::map<std::tuple<std::int64_t, c10::DeviceType, c10::DeviceIndex, c10::ScalarType>, FusedBatch> batches;
    for (const at::Tensor& parameter : group.params()) {
      if (!parameter.grad().defined()) continue;
      auto& slot = adamw.state()[parameter.unsafeGetTensorImpl()];
      if (!slot) slot = first_state(parameter, options);
      auto& state = dynamic_cast<AdamWParamState&>(*slot);
      state.step(state.step() + 1);
      if (parameter.numel() == 0) continue;
      const c10::Device device = parameter.device();
      FusedBatch& batch = batches[{state.step(), device.type(), device.index(), parameter.scalar_type()}];
      batch.settings = {options.lr(), beta1, beta2, options.weight_decay(), options.eps(), false, state.step()};
      batch.parameters.push_back(parameter);
      batch.gradients.push_back(parameter.grad());
      batch.averages.push_back(state.exp_avg());
      batch.squares.push_back(state.exp_avg_sq());
      if (options.amsgrad()) batch.maxima.push_back(state.max_exp_avg_sq());
    }
    for (auto& [key, batch] : batches) all.push_back(std::move(batch));
  }
  return all;
}

}  // namespace

at::Tensor AdamW::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const c10::AutoGradMode enable_grad(true);
    loss = closure();
  }
  if (fits_fused_kernel(*this)) {
    for (const FusedBatch& batch : begin_step(*this)) fsdp::step_batch(batch);
  } else {
    torch::optim::AdamW::step();
  }
  return loss;
}

}  // namespace shoal
