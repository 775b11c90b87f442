#include "fsdp/schedule/scheduled_unit.hpp"

#include <utility>

namespace shoal::fsdp {

const ScheduledUnit& ScheduledUnit::leader() const {
  const auto above = is_companion ? parent.lock() : nullptr;
  return above ? *above : *this;
}

c10::SmallVector<ScheduledUnit*, 3> ScheduledUnit::party() {
  const auto above = is_companion ? parent.lock() : nullptr;
  c10::SmallVector<ScheduledUnit*, 3> members{above ? above.get() : this};
  for (const auto& link : members.front()->companions) {
    if (const auto companion = link.lock()) members.push_back(companion.get());
  }
  return members;
}

Changes ScheduledUnit::take_in_changes() {
  decoys.take();
  store.check_shards();
  const std::optional<std::size_t> written = store.take_written_shard();
  if (store.is_retyped()) {
    end_weights();
    store.lay_out_again();
    gradients.retype();
    reset_weights();
  }
  const bool replaced = store.adopt(*adapter);
  merge_requires_grad();
  return {take_changed_shard().has_value() || replaced, written};
}

void ScheduledUnit::end_weights() {
  if (const auto ending = std::move(weights)) ending->release(/*backward_follows=*/false);
}

}  // namespace shoal::fsdp
