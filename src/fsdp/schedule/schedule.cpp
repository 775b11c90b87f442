#include "fsdp/schedule/schedule.hpp"

#include <algorithm>
#include <exception>
#include <set>

#include "fsdp/runtime/tensors.hpp"

namespace shoal::fsdp {

Schedule::~Schedule() {
  if (!retired_) state_.residency.end_all();
  forget_dead_observers();
}

void Schedule::start() {
  for (const auto& unit : units()) {
    if (const auto earlier = unit->schedule.lock()) earlier->retire(*this);
  }
  for (std::size_t index = 0; index < units().size(); ++index) {
    units()[index].schedule = weak_from_this();
    units()[index].index = index;
  }
  watch_backwards(shared_from_this());
}

void Schedule::retire(Schedule& successor) {
  const std::lock_guard lock(state_.mutex);
  TORCH_CHECK(state_.pass.depth() == 0, "A sharded model cannot be given a new root while ", units()[0].title(),
              " runs.");
  std::vector<std::size_t> numbers;
  for (const auto& unit : units()) {
    reshard(*unit);
    numbers.push_back(std::ranges::find(successor.units(), unit) - successor.units().begin());
  }
  // Their graphs may still have a backward to come.
  successor.state_.recorder.absorb(state_.recorder, numbers);
  state_.residency.end_all();
  for (const auto& unit : units()) unit->schedule.reset();
  retired_ = true;
}

std::unique_lock<std::recursive_mutex> Schedule::lock_for(const ScheduledUnit& unit) {
  std::unique_lock lock(state_.mutex);
  TORCH_CHECK(!retired_ && units().has(unit), "This root does not run ", unit.title(), ".");
  return lock;
}

void Schedule::enter(const ScheduledUnit& unit) {
  const auto lock = lock_for(unit);
  TORCH_CHECK(unit.phase != Phase::Summoned, "The sharded model cannot run while its full parameters are summoned. ",
              "Call the module itself there.");
  // A device's autograd thread may not yet have let go of a backward that threw.
  if (!inside_backward()) backward_.abandon_all();
  forward_.enter(unit);
}

void Schedule::replay(const Event& event) {
  const std::lock_guard lock(state_.mutex);
  has_replayed_ = true;
  event.kind < Event::Plan ? forward_.replay(event) : Backward::replay(shared_backward(), event);
}

void Schedule::end_replay() {
  if (std::exchange(has_replayed_, false) && state_.pass.depth() > 0) reset();
}

void Schedule::leave(const ScheduledUnit& unit, bool failed) {
  const auto lock = lock_for(unit);
  forward_.leave(unit, failed);
}

bool Schedule::is_weight(const at::Tensor& tensor) {
  const std::lock_guard lock(state_.mutex);
  return tensor.defined() &&
         units().storage_owners().contains(tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
}

void Schedule::reset() {
  const std::lock_guard lock(state_.mutex);
  backward_.abandon_all();
  state_.pass.forget_other_ranks();
  forward_.abandon_all();
  for (const auto& unit : units()) {
    unit->decoys.drop();
    unit->gradients.discard();
  }
}

void Schedule::unshard(ScheduledUnit& unit, bool async) {
  const auto lock = lock_for(unit);
  TORCH_CHECK(unit.phase != Phase::Summoned, "The weights of ", unit.title(), " cannot be unsharded while its full ",
              "parameters are summoned.");
  state_.pass.open(Pass::Kind::Unshard);
  try {
    const PlainOps plain;
    state_.pass.prepare(unit, backward_.depth() == 0 ? Purpose::Evaluation : Purpose::Backward);
    if (async) {
      state_.residency.prefetch(unit);
    } else {
      unit.weights->make_present();
    }
    state_.residency.pin(unit);
  } catch (...) {
    state_.pass.close(Outcome::Failed);
    throw;
  }
  state_.pass.close(Outcome::Done);
}

void Schedule::put_shards_back(ScheduledUnit& unit) {
  const auto lock = lock_for(unit);
  if (unit.phase == Phase::Resting) {
    state_.pass.put_shards_back(unit);
  } else if (unit.is_pinned()) {
    state_.residency.release(unit);
  }
}

void Schedule::reshard(ScheduledUnit& unit) {
  const auto lock = lock_for(unit);
  put_shards_back(unit);
  state_.residency.release(unit);
}

void Schedule::unguard(std::vector<ScheduledUnit*> written) {
  const std::lock_guard lock(state_.mutex);
  std::erase_if(written, [](const ScheduledUnit* unit) { return unit->phase != Phase::Resting; });
  for (ScheduledUnit* unit : written) {
    unit->awaits_backward = false;
    put_shards_back(*unit);
    unit->gradients.check_all_are_reduced();
  }
  const PlainOps plain;
  state_.pass.unguard(written);
}

void Schedule::prepare_for_writes(ScheduledUnit& unit) {
  const auto lock = lock_for(unit);
  TORCH_CHECK(state_.pass.depth() == 0, "The full parameters of ", unit.title(), " cannot be summoned or written ",
              "inside a forward or backward pass.");
  reshard(unit);
}

void Schedule::before_step() {
  const std::lock_guard lock(state_.mutex);
  if (is_in_forward()) state_.pass.before_writes();
}

void Schedule::after_step() {
  const std::lock_guard lock(state_.mutex);
  if (is_in_forward()) state_.pass.after_writes();
}

void Schedule::set_stepper(Stepper stepper) {
  const std::lock_guard lock(state_.mutex);
  // A device's autograd thread may not yet have let go of a backward that threw.
  if (!inside_backward()) backward_.abandon_all();
  next_backward_steps_ = static_cast<bool>(stepper);
  state_.gradients.set_stepper(std::move(stepper));
}

void Schedule::finish_gradients() { Backward::run_empty(shared_backward()); }

// A loss may take the output in chunks, as many as this rank likes, with a backward for each that stops at the output.
bool Schedule::leave_for_later(const Graph& graph, const Recorder::Recordings& sources) noexcept {
  const auto is_pin = [](const auto& recording) { return recording->occasion == Occasion::Pin; };
  if (state_.pass.depth() > 0 || state_.pass.calls() != Calls::EachUnit || !std::ranges::all_of(sources, is_pin))
    return false;
  std::set<std::size_t> reached;
  for (const Graph::Leaf& leaf : graph.leaves) {
    if (const auto owner = units().owner_of(leaf.tensor)) reached.insert(*owner);
  }
  const auto awaits = [&](std::size_t unit) {
    return units()[unit].awaits_backward && units()[unit].retention != Retention::None;
  };
  if (!std::ranges::all_of(reached, awaits)) return false;
  try {
    const PlainOps plain;
    for (const std::size_t index : reached) {
      ScheduledUnit& unit = units()[index];
      const CurrentShards current(unit);
      unit.decoys.take(/*takes_gradients=*/true);
      if (!std::exchange(unit.gradients.unreduced, true)) state_.tell(Event::Accumulate, index);
    }
  } catch (const std::exception&) {
    return false;  // A pass meets the same error, where it can be thrown.
  }
  return true;
}

std::function<void()> Schedule::on_backward(const Graph& graph) {
  // Only the outermost backward steps, even if it has no node of this model's. Those nested in it may be many.
  const bool may_step = next_backward_steps_.exchange(false);
  // Another thread may hold the lock while it waits for other ranks, so an unrelated backward must not ask for it.
  const auto is_own = [&](const Graph::Leaf& leaf) { return units().owner_of(leaf.tensor).has_value(); };
  const bool has_weights = std::ranges::any_of(graph.leaves, is_own);
  Recorder::Recordings sources = state_.recorder.sources_of(graph, has_weights);
  if (!has_weights && sources.empty()) return {};
  const std::lock_guard lock(state_.mutex);
  if (retired_ || (has_weights && leave_for_later(graph, sources))) return {};
  return Backward::follow(shared_backward(), graph, std::move(sources), may_step);
}

}  // namespace shoal::fsdp
