#include "shoal/fsdp/adamw.hpp"

#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <tuple>
#include <vector>

namespace shoal {
namespace {

using torch::optim::AdamWOptions;
using torch::optim::AdamWParamState;

/// The arguments of one fused call: tensors of one device, dtype and step count.
struct FusedBatch {
  std::vector<at::Tensor> parameters;
  std::vector<at::Tensor> gradients;
  std::vector<at::Tensor> averages;
  std::vector<at::Tensor> squares;
  std::vector<at::Tensor> maxima;
};

bool fits_fused_kernel(const at::Tensor& parameter) {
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

void step_batch(const FusedBatch& batch, std::int64_t step, const AdamWOptions& options) {
  const auto step_options = at::TensorOptions(batch.parameters.front().device()).dtype(c10::kFloat);
  const std::vector<at::Tensor> steps(batch.parameters.size(), at::full({}, step, step_options));
  const auto [beta1, beta2] = options.betas();
  at::_fused_adamw_(batch.parameters, batch.gradients, batch.averages, batch.squares, batch.maxima, steps, options.lr(),
                    beta1, beta2, options.weight_decay(), options.eps(), options.amsgrad(), /*maximize=*/false);
  // The kernel does not, and autograd relies on it to refuse a graph that saved the old values.
  for (const at::Tensor& parameter : batch.parameters) parameter.unsafeGetTensorImpl()->bump_version();
}

}  // namespace

at::Tensor AdamW::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const c10::AutoGradMode enable_grad(true);
    loss = closure();
  }
  const auto fits = [](const auto& group) { return std::ranges::all_of(group.params(), fits_fused_kernel); };
  if (!std::ranges::all_of(param_groups_, fits)) {
    torch::optim::AdamW::step();
    return loss;
  }

  const c10::NoGradGuard no_grad;
  for (const auto& group : param_groups_) {
    const auto& options = dynamic_cast<const AdamWOptions&>(group.options());
    std::map<std::tuple<std::int64_t, c10::DeviceType, c10::DeviceIndex, c10::ScalarType>, FusedBatch> batches;
    for (const at::Tensor& parameter : group.params()) {
      if (!parameter.grad().defined()) continue;
      auto& slot = state_[parameter.unsafeGetTensorImpl()];
      if (!slot) slot = first_state(parameter, options);
      auto& state = dynamic_cast<AdamWParamState&>(*slot);
      state.step(state.step() + 1);
      if (parameter.numel() == 0) continue;
      const c10::Device device = parameter.device();
      FusedBatch& batch = batches[{state.step(), device.type(), device.index(), parameter.scalar_type()}];
      batch.parameters.push_back(parameter);
      batch.gradients.push_back(parameter.grad());
      batch.averages.push_back(state.exp_avg());
      batch.squares.push_back(state.exp_avg_sq());
      if (options.amsgrad()) batch.maxima.push_back(state.max_exp_avg_sq());
    }
    for (const auto& [key, batch] : batches) step_batch(batch, std::get<0>(key), options);
  }
  return loss;
}

}  // namespace shoal
