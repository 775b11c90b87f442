#include "shoal/fsdp/grad_scaler.hpp"

#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include <cmath>
#include <stdexcept>
#include <utility>

#include "fsdp/gradients/loss_scale.hpp"

namespace shoal {

GradScaler::GradScaler(const GradScalerOptions& options) : options_(options), scale_(options.initial_scale) {
  if (!(scale_ > 0 && std::isfinite(scale_) && options.growth_factor >= 1 && options.growth_interval > 0 &&
        options.backoff_factor > 0 && options.backoff_factor < 1)) {
    throw std::invalid_argument(
        "GradScaler needs a positive initial_scale and growth_interval, a growth_factor of at least 1, and a "
        "backoff_factor between 0 and 1.");
  }
}

void GradScaler::unscale(const ShardedModel& model) {
  if (finite_) return;
  std::vector<at::Tensor> gradients;
  for (const at::Tensor& parameter : model.parameters()) {
    if (parameter.grad().defined()) gradients.push_back(parameter.grad());
  }
  const at::Tensor overflowed = at::zeros({1}, at::TensorOptions(model.device()).dtype(c10::kFloat));
  fsdp::unscale_gradients(gradients, at::full({1}, 1 / scale_, overflowed.options()), overflowed, {model.world()},
                          model.device());
  finite_ = overflowed.item<float>() == 0;
}

bool GradScaler::step(const ShardedModel& model, torch::optim::Optimizer& optimizer) {
  unscale(model);
  if (std::exchange(finite_, std::nullopt) == false) {
    scale_ *= options_.backoff_factor;
    good_steps_ = 0;
    return false;
  }
  optimizer.step();
  if (++good_steps_ % options_.growth_interval == 0) scale_ *= options_.growth_factor;
  return true;
}

}  // namespace shoal
