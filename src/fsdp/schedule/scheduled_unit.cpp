#include "fsdp/schedule/scheduled_unit.hpp"

#include <utility>

#include "fsdp/schedule/schedule.hpp"

namespace shoal::fsdp {

const ScheduledUnit& ScheduledUnit::leader() const {
  const auto above = is_companion ? parent.lock() : nullptr;
  return above ? *above : *this;
}

c10::SmallVector<ScheduledUnit*, 3> ScheduledUnit::with_companions() {
  const auto above = is_companion ? parent.lock() : nullptr;
  c10::SmallVector<ScheduledUnit*, 3> members{above ? above.get() : this};
  for (const auto& link : members.front()->companions) {
    if (const auto companion = link.lock()) members.push_back(companion.get());
  }
  return members;
}

void ScheduledUnit::notice_changes(std::optional<Purpose> purpose) {
  const bool is_backward = purpose == Purpose::Backward;
  decoys.take(is_backward || retention != Retention::None);
  store.check_shards();
  Changes now{.written = store.take_written_shard()};
  now.known = take_changed_shard().has_value() || store.needs_new_blocks() || store.is_replaced();
  now.known |= take_alias_writes() || (now.written && !codecs.empty());
  changes = {changes.known || now.known, changes.written ? changes.written : now.written};
  merge_requires_grad();
  try {
    if (retention != Retention::None) {
      if (const auto root = schedule.lock(); keep_assignments() && root) root->note_weights(*this);
      keep_edits(now.any());
    }
    for (WholeParameter& whole : parameters) {
      if (!has_passing_edits() || !whole.take_edit().defined()) continue;
      TORCH_WARN_ONCE(
          "shoal: '", whole.name(),
          "' was changed while it was unsharded. As on FSDP2, that lasts only until its unit is resharded.");
    }
    const bool lasts =
        is_backward ? !controls.requires_gradient_sync && !controls.reshard_after_backward : purpose && keeps_weights();
    if ((!lasts || changes.any()) && write_back(now.any()) && !is_backward) changes.known = true;
  } catch (...) {
    // A write that is refused must not stay in the weights either.
    changes.known = true;
    drop_edits();
    for (WholeParameter& whole : parameters) whole.unguard();
    throw;
  }
  if (changes.known) drop_edits();
}

void ScheduledUnit::adopt_shards() {
  if (store.needs_new_blocks()) {
    end_weights();
    store.lay_out_again();
    gradients.stash();
    reset_weights();
    gradients.unstash();
  }
  store.adopt();
}

void ScheduledUnit::guard() {
  if (store.sharing() != Sharing::Host || !weights || !weights->resident()) return;
  store.guard();
  for (WholeParameter& whole : parameters) whole.guard();
}

void ScheduledUnit::unguard() {
  store.unguard();
  for (WholeParameter& whole : parameters) whole.unguard();
}

void ScheduledUnit::end_weights() {
  if (const auto ending = std::move(weights)) ending->release(/*backward_follows=*/false);
}

CurrentShards::CurrentShards(ScheduledUnit& unit) : unit_(unit.phase == Phase::Running ? nullptr : &unit) {
  if (unit_ != nullptr) unit_->refresh();
}

CurrentShards::~CurrentShards() {
  if (unit_ != nullptr) unit_->rest();
}

}  // namespace shoal::fsdp
