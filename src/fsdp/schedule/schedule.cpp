#include "fsdp/schedule/schedule.hpp"

#include <algorithm>

#include "fsdp/runtime/tensors.hpp"

namespace shoal::fsdp {

Schedule::~Schedule() {
  if (!retired_) parts_.residency.end_all();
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
  const std::lock_guard lock(parts_.mutex);
  TORCH_CHECK(parts_.pass.depth() == 0, "A sharded model cannot be given a new root while ", units()[0].title(),
              " runs.");
  std::vector<std::size_t> numbers;
  for (const auto& unit : units()) {
    reshard(*unit);
    numbers.push_back(std::ranges::find(successor.units(), unit) - successor.units().begin());
  }
  // Their graphs may still have a backward to come.
  successor.parts_.recorder.absorb(parts_.recorder, numbers);
  parts_.residency.end_all();
  for (const auto& unit : units()) unit->schedule.reset();
  retired_ = true;
}

std::unique_lock<std::recursive_mutex> Schedule::lock_for(const ScheduledUnit& unit) {
  std::unique_lock lock(parts_.mutex);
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

void Schedule::leave(const ScheduledUnit& unit, bool failed) {
  const auto lock = lock_for(unit);
  forward_.leave(unit, failed);
}

bool Schedule::is_weight(const at::Tensor& tensor) {
  const std::lock_guard lock(parts_.mutex);
  return tensor.defined() &&
         units().storage_owners().contains(tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
}

void Schedule::reset() {
  const std::lock_guard lock(parts_.mutex);
  backward_.abandon_all();
  parts_.pass.forget_other_ranks();
  forward_.abandon_all();
  parts_.start_over(/*release=*/false);
}

void Schedule::unshard(ScheduledUnit& unit, bool async) {
  const auto lock = lock_for(unit);
  TORCH_CHECK(unit.phase != Phase::Summoned, "The weights of ", unit.title(), " cannot be unsharded while its full ",
              "parameters are summoned.");
  parts_.pass.open("unshard");
  try {
    const PlainOps plain;
    parts_.pass.prepare(unit, backward_.depth() == 0 ? Purpose::Evaluation : Purpose::Backward);
    if (async) {
      parts_.residency.prefetch(unit);
    } else {
      unit.weights->make_present();
    }
    parts_.residency.pin(unit);
  } catch (...) {
    parts_.pass.close(Outcome::Failed);
    throw;
  }
  parts_.pass.close(Outcome::Done);
}

void Schedule::reshard(ScheduledUnit& unit) {
  const auto lock = lock_for(unit);
  const bool exposed = unit.is_pinned() && unit.phase == Phase::Resting;
  parts_.residency.release(unit);
  if (!exposed) return;
  parts_.pass.open("reshard");
  try {
    parts_.pass.include(unit);
  } catch (...) {
    parts_.pass.close(Outcome::Failed);
    throw;
  }
  parts_.pass.close(Outcome::Done);
}

void Schedule::prepare_for_writes(ScheduledUnit& unit) {
  const auto lock = lock_for(unit);
  TORCH_CHECK(parts_.pass.depth() == 0, "The full parameters of ", unit.title(), " cannot be summoned or written ",
              "inside a forward or backward pass.");
  reshard(unit);
}

void Schedule::before_step() {
  const std::lock_guard lock(parts_.mutex);
  if (is_in_forward()) parts_.pass.before_writes();
}

void Schedule::after_step() {
  const std::lock_guard lock(parts_.mutex);
  if (is_in_forward()) parts_.pass.after_writes();
}

void Schedule::set_stepper(Stepper stepper) {
  const std::lock_guard lock(parts_.mutex);
  // A device's autograd thread may not yet have let go of a backward that threw.
  if (!inside_backward()) backward_.abandon_all();
  next_backward_steps_ = static_cast<bool>(stepper);
  parts_.gradients.set_stepper(std::move(stepper));
}

void Schedule::finish_gradients() { Backward::run_empty(shared_backward()); }

void Schedule::on_backward(const Graph& graph) {
  // Only the outermost backward steps, even if it has no node of this model's. Those nested in it may be many.
  const bool may_step = next_backward_steps_.exchange(false);
  // Another thread may hold the lock while it waits for other ranks, so an unrelated backward must not ask for it.
  const auto is_own = [&](const Graph::Leaf& leaf) { return units().owner_of(leaf.tensor).has_value(); };
  if (std::ranges::none_of(graph.leaves, is_own) && parts_.recorder.sources_of(graph).empty()) return;
  const std::lock_guard lock(parts_.mutex);
  if (!retired_) Backward::follow(shared_backward(), graph, may_step);
}

}  // namespace shoal::fsdp
