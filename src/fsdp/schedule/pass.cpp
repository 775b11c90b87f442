#include "fsdp/schedule/pass.hpp"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "fsdp/runtime/attempts.hpp"
#include "fsdp/runtime/heap.hpp"
#include "fsdp/runtime/tensors.hpp"

namespace shoal::fsdp {
namespace {

void note_shared(const ScheduledUnit& unit, std::vector<Group>& groups) {
  if (unit.store.sharing() == Sharing::Host && unit.weights && unit.weights->resident())
    add_group(groups, *unit.mesh.shard);
}

void show_decoys(ScheduledUnit& unit) {
  unit.decoys.show_on_shards();
  unit.decoys.show();
}

}  // namespace

const char* Pass::kind_name() const {
  if (kind_ == Kind::Unshard) return "unshard";
  return kind_ == Kind::Forward ? "forward" : "backward";
}

std::string Pass::label(const char* moment) const {
  return std::string(moment) + " " + kind_name() + ", pass " + std::to_string(number_) + units_[0].label(" of");
}

void Pass::open(Kind kind) {
  if (depth_++ > 0) return;
  kind_ = kind;
  is_alone_ = true;
  context_.collectives.begin_pass();
}

void Pass::await_shards(const Marker& written) const {
  context_.streams.wait(StreamRole::Cast, written);    // order: the optimizer's step comes before the cast
  context_.streams.wait(StreamRole::Gather, written);  // order: the optimizer's step comes before the gather
}

void Pass::prepare(std::span<const std::size_t> units, Purpose purpose) {
  const bool is_backward = purpose == Purpose::Backward;
  std::vector<ScheduledUnit*> starting;
  for (const std::size_t index : units) {
    ScheduledUnit& unit = units_[index];
    if (unit.phase != Phase::Resting) continue;
    if (!is_backward) unit.encode();
    unit.refresh(/*trains=*/purpose != Purpose::Evaluation);
    unit.phase = Phase::Running;
    unit.is_used_ahead |= purpose == Purpose::Training && unit.retention != Retention::None && !unit.awaits_backward;
    unit.notice_changes(purpose);
    if (!is_backward && unit.retention == Retention::None) unit.was_called = false;
    starting.push_back(&unit);
  }
  if (starting.empty()) return;
  if (!is_backward) make_room_for_activations(starting);

  std::vector<ScheduledUnit*> stale = starting;
  if (std::ranges::all_of(starting, [&](const auto* unit) { return residency_.may_run_alone(*unit, purpose); })) {
    for (const ScheduledUnit* unit : starting) {
      if (residency_.is_current(*unit)) Residency::refuse_unknown_write(*unit);
    }
    std::erase_if(stale, [&](const ScheduledUnit* unit) { return residency_.is_current(*unit); });
  }
  renew(stale, purpose);
  for (ScheduledUnit* unit : starting) {
    unit->last_purpose = purpose;
    unit->allow_wide_gradients();
    if (!is_backward) unit->decoys.show();
    if (!is_backward) unit->store.watch_shards();
    unit->adapter->expose(true);
  }
}

void Pass::make_room_for_activations(std::span<ScheduledUnit* const> units) {
  std::vector<Gradients*> idle(units.size());
  std::ranges::transform(units, idle.begin(), [](ScheduledUnit* unit) { return &unit->gradients; });
  Gradients::lend_buffers_to_heap(idle);
  // The first step ran without the optimizer's state, so it leaves holes in the heap that later steps do not fill.
  if (!has_trimmed_heap_ && std::ranges::any_of(idle, &Gradients::are_spent)) {
    has_trimmed_heap_ = true;
    trim_heap();
  }
}

void Pass::renew(std::span<ScheduledUnit* const> units, Purpose purpose) {
  if (units.empty()) return;
  is_alone_ = false;
  unguard(units);
  bool any_copied = false;
  for (ScheduledUnit* unit : units) {
    unit->adopt_shards();
    any_copied |= unit->store.copied_shards();
  }
  // The engine's own copies into the blocks are not covered by the user's event.
  const Marker stepped = purpose != Purpose::Backward ? std::exchange(post_optimizer_, nullptr) : nullptr;
  await_shards(stepped && !any_copied ? stepped : context_.streams.mark(StreamRole::Compute));
  std::vector<Group> groups;
  for (ScheduledUnit* unit : units) {
    residency_.renew(*unit, purpose);
    note_shared(*unit, groups);
  }
  for (const Group& group : groups) residency_.share(units, group, label("begin"));
  for (ScheduledUnit* unit : units) {
    note_shared(*unit, groups_);
    // A forward waits for each unit's transfer as it comes to hold the unit.
    const bool can_wait = purpose != Purpose::Backward && !unit->is_pinned() && unit->holds == 0;
    const bool arriving = unit->weights->presence() == Presence::Arriving;
    if (unit->weights->resident() && !(arriving && can_wait)) unit->weights->make_present();
  }
}

void Pass::unguard(std::span<ScheduledUnit* const> units) {
  std::vector<Group> groups;
  for (const ScheduledUnit* unit : units) {
    if (unit->store.is_guarded()) add_group(groups, *unit->mesh.shard);
  }
  const std::string action = groups.empty() ? ""
                             : depth_ > 0   ? label("prepare")
                                            : units_[0].label("change the weights of");
  for (const Group& group : groups) context_.collectives.barrier(group, action);
  for (ScheduledUnit* unit : units) {
    if (unit->store.is_guarded()) unit->unguard();
  }
}

void Pass::prepare(const ScheduledUnit& unit, Purpose purpose) {
  TORCH_CHECK(!unit.is_stepped, "The backward needs ", unit.title(), " again, after backward_and_step has updated it. ",
              "This model needs an ordinary backward, and then the optimizer's step.");
  prepare({&unit.index, 1}, purpose);
}

void Pass::put_shards_back(ScheduledUnit& unit) {
  if (unit.retention == Retention::None && !unit.has_edits()) return;
  const PlainOps plain;
  Attempts attempt;
  attempt([&] {
    unit.refresh();
    unit.notice_changes();
  });
  const bool stays = unit.retention == Retention::Kept && unit.awaits_backward && unit.has_gathered_weights();
  attempt([&] { stays ? residency_.end_retention(unit) : residency_.release(unit); });
  if (unit.weights)
    attempt([&] { stays ? unit.store.watch_shards() : unit.weights->release(/*backward_follows=*/false); });
  if (calls_ == Calls::RootOnly) attempt([&] { show_decoys(unit); });
  attempt([&] { unit.adapter->expose(false); });
  attempt([&] { unit.rest(); });
  attempt.rethrow();
}

void Pass::before_writes() {
  const PlainOps plain;
  end_transfers();
  check_for_writes(/*communicate=*/true);
  std::vector<ScheduledUnit*> running;
  for (const auto& unit : units_) {
    if (unit->phase != Phase::Running) continue;
    unit->decoys.take();
    unit->decoys.show();
    running.push_back(unit.get());
    note_shared(*unit, groups_);
  }
  unguard(running);
}

void Pass::after_writes() {
  const PlainOps plain;
  for (const auto& unit : units_) {
    if (unit->phase != Phase::Running) continue;
    unit->encode();
    unit->take_changed_shard();
    unit->store.adopt();
  }
  await_shards(context_.streams.mark(StreamRole::Compute));
  std::vector<ScheduledUnit*> renewed;
  for (const auto& unit : units_) {
    if (unit->phase != Phase::Running) continue;
    unit->changes.known = true;
    residency_.renew(*unit, unit->last_purpose);
    renewed.push_back(unit.get());
  }
  for (const Group& group : groups_) residency_.share(renewed, group, label("resume"));
  for (ScheduledUnit* unit : renewed) {
    for (const auto& codec : unit->codecs) {
      if (unit->has_weights()) codec->refill(/*present=*/true);
    }
    if (unit->weights->resident()) unit->weights->make_present();
    unit->forget_writes();
    unit->store.watch_shards();
  }
}

void Pass::deliver_now() {
  for (Delivery& delivery : deliveries_) delivery.accumulate();
  const PlainOps plain;
  for (const auto& unit : units_) {
    if (unit->phase == Phase::Running) unit->decoys.show();
  }
}

void Pass::end_transfers() const {
  bool offloaded = false;
  for (const auto& unit : units_) {
    if (unit->phase != Phase::Running || !unit->weights) continue;
    offloaded |= unit->store.home() != context_.device;
    // A transfer that was not needed after all still reads shards, which may now be written.
    if (unit->weights->presence() != Presence::Arriving) continue;
    if (unit->weights->resident()) {
      unit->weights->make_present();
    } else if (!unit->is_pinned()) {
      unit->weights->release(/*backward_follows=*/false);
    }
  }
  if (!offloaded) return;
  const Marker copied = context_.streams.mark(StreamRole::Cast);
  Streams::block_host(copied);  // order: shards are copied before the host steps them
}

/// A write to shared weights reaches every rank, so the barrier that ends their reading also tells them of it.
void Pass::check_for_writes(bool communicate) {
  const auto count = static_cast<std::int64_t>(units_.size());
  std::int64_t written = -1;
  for (const auto& unit : units_) {
    if (unit->phase != Phase::Running) continue;
    const std::optional<std::size_t> parameter = unit->take_lost_write();
    if (parameter && written < 0) written = static_cast<std::int64_t>(*parameter * units_.size() + unit->index);
  }
  for (const Group& group : communicate ? groups_ : std::span<const Group>()) {
    const at::Tensor message = at::empty({1}, at::TensorOptions(c10::kLong));
    *message.mutable_data_ptr<std::int64_t>() = written;
    context_.collectives.wait(context_.collectives.all_reduce(group, label("end"), message, c10d::ReduceOp::MAX));
    written = *message.const_data_ptr<std::int64_t>();
  }
  if (written >= 0) units_[written % count].refuse_write(written / count);
}

bool Pass::retains(const ScheduledUnit& unit) const {
  return unit.retention != Retention::None ||
         (kind_ == Kind::Forward && calls_ == Calls::EachUnit && unit.keeps_weights());
}

void Pass::put_back(ScheduledUnit& unit, bool failed) const {
  Attempts attempt;
  residency_.end_prefetch(unit);
  // Ranks must agree on this even if only some have failed.
  const bool needs_guard = retains(unit);
  if (needs_guard && !failed && !unit.is_pinned() && kind_ == Kind::Forward && calls_ == Calls::EachUnit)
    unit.retention = Retention::Kept;
  if (failed && unit.retention == Retention::None && unit.weights) {
    attempt([&] { unit.weights->release(/*backward_follows=*/false); });
  }
  const bool exposed = unit.retention != Retention::None && unit.has_weights() && (unit.is_pinned() || unit.was_called);
  attempt([&] { unit.decoys.take(); });
  // Code that adds to an unsynced gradient by hand first asks whether there is one.
  if (exposed && unit.retention != Retention::Carried && calls_ == Calls::EachUnit)
    attempt([&] { unit.decoys.show(/*takes_sums=*/unit.awaits_backward); });
  if (calls_ == Calls::RootOnly) attempt([&] { show_decoys(unit); });
  attempt([&] { unit.merge_requires_grad(); });
  attempt([&] {
    const std::optional<std::size_t> written = unit.store.take_written_shard();
    std::optional<std::size_t> piece = unit.take_changed_shard();
    if (std::exchange(unit.is_stepped, false)) return;
    if (written && !unit.computes_on_shard(unit.store.layout().pieces[*written].parameters.front())) piece = written;
    unit.changes.known |= piece.has_value();
    TORCH_CHECK(!piece, "The shard of '", name_of(unit.store.shards()[*piece]), "' was changed ", "during a ",
                kind_name(), " pass, which may or may not have seen the change. Change shards between passes.");
  });
  if (needs_guard) attempt([&] { unit.guard(); });
  const bool awaited =
      unit.retention != Retention::None || unit.last_purpose == Purpose::Training || unit.has_weights();
  if (unit.weights && ((unit.weights->holds_copy() && awaited) || unit.store.is_guarded()))
    attempt([&] { unit.store.watch_shards(); });
  attempt([&] { unit.adapter->expose(exposed); });
  attempt([&] { unit.rest(); });
  unit.phase = Phase::Resting;
  attempt.rethrow();
}

void Pass::drop_weights(ScheduledUnit& unit) const {
  residency_.end_retention(unit);
  unit.drop_edits();
  if (calls_ == Calls::EachUnit) unit.decoys.drop();
  unit.adapter->expose(false);
  if (unit.weights) unit.weights->release(/*backward_follows=*/false);
  unit.forget_writes();
}

void Pass::close(Outcome outcome) {
  if (--depth_ > 0) return;
  Attempts attempt;
  {
    const PlainOps plain;
    attempt([&] { end_transfers(); });
    for (const auto& unit : units_) {
      if (unit->phase != Phase::Running || !unit->weights || !unit->weights->resident() || retains(*unit)) continue;
      attempt([&] { unit->weights->release(/*backward_follows=*/false); });
    }
    attempt([&] { check_for_writes(outcome != Outcome::Abandoned); });
    const bool is_spoilt = attempt.failed();
    for (const auto& unit : units_) {
      if (unit->phase != Phase::Running) continue;
      unit->changes.known |= is_spoilt;
      attempt([&] { put_back(*unit, is_spoilt || outcome != Outcome::Done); });
      // What a refused write has left in retained weights must not be taken for the user's next one.
      if (is_spoilt) attempt([&] { drop_weights(*unit); });
    }
  }
  // A write that was refused has still reached this host's mirror, and no other.
  for (const auto& unit : units_) {
    MirroredWeights* mirror = outcome != Outcome::Done || attempt.failed() ? unit->mirror() : nullptr;
    if (mirror != nullptr) mirror->distrust();
  }
  if (!groups_.empty()) ++number_;
  groups_.clear();
  context_.collectives.end_pass();
  std::vector<Delivery> deliveries = std::exchange(deliveries_, {});
  if (outcome != Outcome::Done) return;
  attempt.rethrow();
  for (Delivery& delivery : deliveries) delivery.accumulate();
  for (const Delivery& delivery : deliveries) delivery.announce();
}

}  // namespace shoal::fsdp
