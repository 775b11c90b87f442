#pragma once

#include <memory>

#include "fsdp/runtime/fused_batch.hpp"
#include "fsdp/runtime/write_watch.hpp"

/// Takes over torch's fused AdamW kernel on the CPU, whichever optimizer of either language calls it.
namespace shoal::fsdp {

class StepObserver : public WriteObserver {
 public:
  /// Makes the step, by step_batch, in place of being told of its writes. The tensors are contiguous.
  virtual void step(const FusedBatch& batch) = 0;
};

/// As observe_writes.
void observe_steps(std::weak_ptr<StepObserver> observer);

/// The kernel takes a tensor's last elements one by one, which rounds otherwise than its vectors do. After this call
/// it does not, so the bits do not depend on where shards end.
void round_all_elements_alike();

}  // namespace shoal::fsdp
