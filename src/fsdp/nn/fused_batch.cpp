#include "fsdp/nn/fused_batch.hpp"

#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros_like.h>
#include <torch/optim/adamw.h>

#include <algorithm>
#include <map>
#include <memory>
#include <tuple>
#include <utility>

namespace shoal::fsdp {
namespace {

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

}  // namespace

bool fits_fused_kernel(const torch::optim::Optimizer& adamw) {
  const auto fits = [](const auto& group) { return std::ranges::all_of(group.params(), is_fusable); };
  return std::ranges::all_of(adamw.param_groups(), fits);
}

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

void step_batch(const FusedBatch& batch) {
  const c10::NoGradGuard no_grad;
  const AdamSettings& settings = batch.settings;
  const auto step_options = at::TensorOptions(batch.parameters.front().device()).dtype(c10::kFloat);
  const std::vector<at::Tensor> steps(batch.parameters.size(), at::full({}, settings.step, step_options));
  at::_fused_adamw_(batch.parameters, batch.gradients, batch.averages, batch.squares, batch.maxima, steps, settings.lr,
                    settings.beta1, settings.beta2, settings.weight_decay, settings.eps, !batch.maxima.empty(),
                    settings.maximize);
  // The kernel does not, and autograd relies on it to refuse a graph that saved the old values.
  for (const at::Tensor& parameter : batch.parameters) parameter.unsafeGetTensorImpl()->bump_version();
}

}  // namespace shoal::fsdp
