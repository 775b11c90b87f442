#include "shoal/fsdp/adamw.hpp"

#include "fsdp/nn/fused_batch.hpp"

namespace shoal {

at::Tensor AdamW::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const c10::AutoGradMode enable_grad(true);
    loss = closure();
  }
  if (fsdp::fits_fused_kernel(*this)) {
    for (const fsdp::FusedBatch& batch : fsdp::begin_step(*this)) fsdp::step_batch(batch);
  } else {
    torch::optim::AdamW::step();
  }
  return loss;
}

}  // namespace shoal
