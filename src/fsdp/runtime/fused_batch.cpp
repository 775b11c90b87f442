#include "fsdp/runtime/fused_batch.hpp"

#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/full.h>
#include <c10/core/GradMode.h>

namespace shoal::fsdp {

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
