#include "fsdp/schedule/residency.hpp"

#include <ATen/SequenceNumber.h>
#include <c10/util/ScopeExit.h>

#include <exception>
#include <utility>

#include "fsdp/runtime/tensors.hpp"

namespace shoal::fsdp {
namespace {

constexpr std::size_t kMaxPrefetches = 2;
/// Enough for the root, the unit that runs and the next one.
constexpr std::size_t kBuffersKeptByReshard = 3;

std::unique_ptr<Weights> make_weights(ScheduledUnit& unit, Context& context) {
  if (unit.needs_gathering()) return make_gathered_weights(unit, context);
  if (unit.is_shared_across_hosts()) return std::make_unique<MirroredWeights>(unit, context);
  return std::make_unique<ResidentWeights>(unit);
}

}  // namespace

bool Residency::is_current(const ScheduledUnit& unit) const {
  const bool retained = calls_ == Calls::EachUnit ? unit.retention != Retention::None : unit.is_pinned();
  return retained && unit.has_weights() && unit.weights->resident() != unit.needs_gathering() && !unit.changes.known;
}

bool Residency::may_run_alone(const ScheduledUnit& unit, Purpose purpose) const {
  if (unit.changes.known && unit.weights) return false;
  if (purpose != Purpose::Backward) return unit.keeps_weights() || is_current(unit);
  return !unit.controls.requires_gradient_sync && !unit.controls.reshard_after_backward;
}

void Residency::refuse_unknown_write(const ScheduledUnit& unit) {
  TORCH_CHECK(!unit.changes.written, "The shard of '", name_of(unit.store.shards()[*unit.changes.written]),
              "' was changed ", "through .data or another alias while the weights of ", unit.title(),
              " were kept, so they are out of date. ",
              "Reshard the unit first, or make the change before forward or after backward.");
}

void Residency::renew(ScheduledUnit& unit, Purpose purpose) {
  const Changes changes = unit.changes;
  const auto follow = c10::make_scope_exit([&] { unit.changes = {}; });
  bool changed = changes.known;
  if (unit.weights && unit.weights->resident() == unit.needs_gathering()) unit.end_weights();
  if (!unit.weights) {
    units_.weigh_copies();
    unit.weights = make_weights(unit, context_);
    units_.note_weights(unit.index);
    changed = true;
  }
  const Purpose previous = std::exchange(unit.last_purpose, purpose);
  const bool follows = unit.weights->resident();
  if (purpose == Purpose::Backward) {
    // Each rank casts its own blocks, so it may decide alone. Only a forward with gradients leaves them watched.
    changed |= follows && (previous != Purpose::Training || changes.written);
  } else {
    // A write that only some ranks can see may have come since the last forward.
    changed |= unit.retention == Retention::None || unit.retention == Retention::Kept || follows;
  }
  if (!unit.is_pinned()) unit.retention = Retention::None;
  if (!changed && changes.written && unit.weights->holds_copy()) {
    unit.weights->renew();
    refuse_unknown_write(unit);
  }
  // A mirror finds out for itself what has changed.
  if (!changed && unit.mirror() == nullptr) return;
  const bool was_present = unit.weights->presence() == Presence::Present;
  unit.weights->renew();
  if (was_present && unit.has_gathered_weights() && (unit.is_pinned() || unit.holds > 0)) {
    unit.weights->make_present();
  }
}

void Residency::share(std::span<ScheduledUnit* const> units, const Group& group, const std::string& label) {
  std::vector<MirroredWeights*> mirrors;
  for (const ScheduledUnit* unit : units) {
    MirroredWeights* mirror = unit->mirror();
    if (mirror == nullptr || unit->mesh.shard->backend() != group.backend()) continue;
    const std::size_t leader = unit->leader().index;
    mirror->set_turn(turns_.empty() ? leader : turns_[leader]);
    mirrors.push_back(mirror);
  }
  if (mirrors.empty()) return context_.collectives.barrier(group, label);
  MirroredWeights::update(mirrors, label);
}

void Residency::expect_order(std::span<const std::size_t> order) {
  turns_.assign(units_.size(), order.size());
  for (std::size_t turn = order.size(); turn-- > 0;) turns_[order[turn]] = turn;
}

void Residency::prefetch(ScheduledUnit& unit) {
  if (unit.phase != Phase::Running) return;
  if (unit.options.limit_all_gathers && prefetched_.size() >= kMaxPrefetches) return;
  const ScheduledUnit& leader = unit.leader();
  const bool is_kept = leader.is_pinned() || (leader.awaits_backward && leader.keeps_weights());
  if (leader.holds == 0 && !is_kept) prefetched_.insert(leader.index);
  for (ScheduledUnit* member : unit.with_companions()) {
    if (member->phase == Phase::Running) member->weights->prefetch();
  }
}

void Residency::prefetch(const ScheduledUnit::Links& links) {
  for (const auto& link : links) {
    if (const auto unit = link.lock(); unit && units_.has(*unit)) prefetch(*unit);
  }
}

void Residency::pin(ScheduledUnit& unit) {
  if (std::exchange(unit.retention, Retention::Pinned) == Retention::Pinned) return;
  unit.pin = recorder_.begin_span(unit, recorder_.begin(Occasion::Pin), at::sequence_number::peek(), true);
}

void Residency::end_retention(ScheduledUnit& unit) {
  if (unit.has_passing_edits()) unit.drop_edits();
  if (std::exchange(unit.retention, Retention::None) != Retention::Pinned) return;
  const Hold pin = std::exchange(unit.pin, {});
  recorder_.end_span(unit, pin);
  recorder_.end(pin.recording);
}

void Residency::release(ScheduledUnit& unit) {
  const bool pinned = unit.is_pinned();
  end_retention(unit);
  if (!unit.has_gathered_weights() || unit.holds > 0) return;
  const PlainOps plain;
  unit.weights->release(/*backward_follows=*/false);
  if (pinned) context_.gathered.trim(kBuffersKeptByReshard);
}

void Residency::release_idle(bool may_carry) {
  for (const auto& unit : units_) {
    if (unit->phase != Phase::Running || (may_carry && unit->retention == Retention::Kept && !unit->awaits_backward))
      continue;
    unit->awaits_backward = unit->is_used_ahead = false;
    end_retention(*unit);
    if (!unit->weights || unit->holds > 0) continue;
    const bool carried = may_carry && !unit->controls.reshard_after_backward && !unit->syncs_gradients();
    if (carried && (unit->has_gathered_weights() || calls_ == Calls::EachUnit)) unit->retention = Retention::Carried;
    if (!carried && unit->has_gathered_weights()) unit->weights->release(/*backward_follows=*/false);
  }
}

void Residency::end_all() noexcept {
  for (const auto& unit : units_) {
    try {
      // A module that outlives its model goes on holding the whole parameters.
      if (calls_ == Calls::EachUnit && unit->retention != Retention::None && unit->has_weights()) unit->weights.reset();
      unit->end_weights();
    } catch (const std::exception&) {
      unit->withdraw_weights();
    }
  }
}

}  // namespace shoal::fsdp
