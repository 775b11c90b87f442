#include "fsdp/schedule/pass.hpp"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <exception>

#include "fsdp/runtime/heap.hpp"
#include "fsdp/runtime/tensors.hpp"

namespace shoal::fsdp {
namespace {

void note_shared(const ScheduledUnit& unit, std::vector<Group>& groups) {
  if (unit.store.sharing() != Sharing::Host || !unit.weights || !unit.weights->resident()) return;
  const auto same = [&](const Group& group) { return group.backend() == unit.mesh.shard->backend(); };
  if (std::ranges::none_of(groups, same)) groups.push_back(*unit.mesh.shard);
}

/// Runs several actions although some throw, and keeps the first exception.
class Attempts {
 public:
  template <typename Action>
  void operator()(const Action& action) {
    try {
      action();
    } catch (...) {
      if (!error_) error_ = std::current_exception();
    }
  }

  bool failed() const { return error_ != nullptr; }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  std::exception_ptr error_;
};

}  // namespace

std::string Pass::label(const char* moment) const {
  return std::string(moment) + " " + kind_ + ", pass " + std::to_string(number_) + units_[0].label(" of");
}

void Pass::open(const char* kind) {
  if (depth_++ > 0) return;
  ++number_;
  kind_ = kind;
  context_.collectives.begin_pass();
}

void Pass::await_shards(const Marker& written) const {
  context_.streams.wait(StreamRole::Cast, written);    // order: the optimizer's step comes before the cast
  context_.streams.wait(StreamRole::Gather, written);  // order: the optimizer's step comes before the gather
}

void Pass::prepare(std::span<const std::size_t> units, Purpose purpose) {
  std::vector<std::pair<ScheduledUnit*, Changes>> prepared;
  std::vector<Gradients*> idle;
  bool any_copied = false;
  for (const std::size_t index : units) {
    ScheduledUnit& unit = units_[index];
    if (unit.phase != Phase::Resting) continue;
    if (purpose != Purpose::Backward) unit.adapter->derive_shards();
    unit.adapter->refresh(unit.store.shards());
    unit.phase = Phase::Running;
    if (purpose != Purpose::Evaluation) unit.adapter->check_for_strays();
    if (purpose != Purpose::Backward) idle.push_back(&unit.gradients);
    prepared.emplace_back(&unit, unit.take_in_changes());
    any_copied |= unit.store.copied_shards();
    if (purpose != Purpose::Backward) unit.decoys.show();
  }
  if (prepared.empty()) return;
  Gradients::lend_buffers_to_heap(idle);
  // The first step ran without the optimizer's state, so it leaves holes in the heap that later steps do not fill.
  if (!has_trimmed_heap_ && std::ranges::any_of(idle, &Gradients::are_spent)) {
    has_trimmed_heap_ = true;
    trim_heap();
  }

  // The engine's own copies into the blocks are not covered by the user's event.
  const Marker stepped = purpose != Purpose::Backward ? std::exchange(post_optimizer_, nullptr) : nullptr;
  await_shards(stepped && !any_copied ? stepped : context_.streams.mark(StreamRole::Compute));
  std::vector<Group> groups;
  std::vector<ScheduledUnit*> renewed;
  for (const auto& [unit, changes] : prepared) {
    residency_.renew(*unit, purpose, changes);
    note_shared(*unit, groups);
    renewed.push_back(unit);
  }
  for (const Group& group : groups) residency_.share(renewed, group, label("begin"));
  for (ScheduledUnit* unit : renewed) {
    note_shared(*unit, groups_);
    // A forward waits for each unit's transfer as it comes to hold the unit.
    const bool can_wait = purpose != Purpose::Backward && !unit->is_pinned() && unit->holds == 0;
    const bool arriving = unit->weights->presence() == Presence::Arriving;
    if (unit->weights->resident() && !(arriving && can_wait)) unit->weights->make_present();
    if (purpose != Purpose::Backward) unit->store.watch_shards();
    unit->adapter->expose(true);
  }
}

void Pass::prepare(const ScheduledUnit& unit, Purpose purpose) {
  TORCH_CHECK(!unit.is_stepped, "The backward needs ", unit.title(), " again, after backward_and_step has updated it. ",
              "This model needs an ordinary backward, and then the optimizer's step.");
  prepare({&unit.index, 1}, purpose);
}

void Pass::include(ScheduledUnit& unit) {
  unit.adapter->refresh(unit.store.shards());
  unit.phase = Phase::Running;
  unit.take_changed_shard();
  unit.store.take_written_shard();
  note_shared(unit, groups_);
}

void Pass::before_writes() {
  const PlainOps plain;
  end_transfers();
  check_for_writes(/*communicate=*/true);
  for (const auto& unit : units_) {
    if (unit->phase != Phase::Running) continue;
    unit->decoys.take();
    unit->decoys.show();
  }
}

void Pass::after_writes() {
  const PlainOps plain;
  for (const auto& unit : units_) {
    if (unit->phase != Phase::Running) continue;
    unit->adapter->derive_shards();
    unit->take_changed_shard();
    unit->store.adopt(*unit->adapter);
  }
  await_shards(context_.streams.mark(StreamRole::Compute));
  std::vector<ScheduledUnit*> renewed;
  for (const auto& unit : units_) {
    if (unit->phase != Phase::Running) continue;
    residency_.renew(*unit, unit->last_purpose, {.known = true});
    renewed.push_back(unit.get());
  }
  for (const Group& group : groups_) residency_.share(renewed, group, label("resume"));
  for (ScheduledUnit* unit : renewed) {
    if (unit->weights->presence() == Presence::Present) unit->adapter->weights_moved(/*present=*/true);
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

void Pass::put_back(ScheduledUnit& unit) const {
  Attempts attempt;
  const bool present = unit.weights && unit.weights->presence() == Presence::Present;
  attempt([&] {
    unit.decoys.take();
    if (unit.is_pinned() || calls_ == Calls::RootOnly) unit.decoys.show();
  });
  attempt([&] { unit.merge_requires_grad(); });
  attempt([&] {
    const std::optional<std::size_t> written = unit.store.take_written_shard();
    std::optional<std::size_t> piece = unit.take_changed_shard();
    if (std::exchange(unit.is_stepped, false)) return;
    if (written && !unit.computes_on_shard(unit.store.layout().pieces[*written].parameters.front())) piece = written;
    TORCH_CHECK(!piece, "The shard of '", name_of(unit.store.shards()[*piece]), "' was changed ", "during a ", kind_,
                " pass, which may or may not have seen the change. Change shards between passes.");
  });
  const bool awaited = unit.retention != Retention::None || unit.last_purpose == Purpose::Training;
  if (unit.weights && unit.weights->holds_copy() && (awaited || present)) attempt([&] { unit.store.watch_shards(); });
  attempt([&] { unit.adapter->expose(unit.is_pinned() && present); });
  attempt([&] { unit.adapter->rest(unit.store.shards()); });
  unit.phase = Phase::Resting;
  attempt.rethrow();
}

void Pass::close(Outcome outcome) {
  if (--depth_ > 0) return;
  Attempts attempt;
  {
    const PlainOps plain;
    attempt([&] { end_transfers(); });
    for (const auto& unit : units_) {
      if (unit->phase != Phase::Running || !unit->weights || !unit->weights->resident()) continue;
      const bool stays = unit->is_pinned() && unit->weights->presence() == Presence::Present;
      if (!stays) attempt([&] { unit->weights->release(/*backward_follows=*/false); });
    }
    attempt([&] { check_for_writes(outcome != Outcome::Abandoned); });
    for (const auto& unit : units_) {
      if (unit->phase == Phase::Running) attempt([&] { put_back(*unit); });
    }
  }
  // A write that was refused has still reached this host's mirror, and no other.
  for (const auto& unit : units_) {
    MirroredWeights* mirror = outcome != Outcome::Done || attempt.failed() ? unit->mirror() : nullptr;
    if (mirror != nullptr) mirror->distrust();
  }
  groups_.clear();
  context_.collectives.end_pass();
  std::vector<Delivery> deliveries = std::exchange(deliveries_, {});
  if (outcome != Outcome::Done) return;
  attempt.rethrow();
  for (Delivery& delivery : deliveries) delivery.accumulate();
  for (const Delivery& delivery : deliveries) delivery.announce();
}

}  // namespace shoal::fsdp
