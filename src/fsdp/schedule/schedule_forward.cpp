#include <ATen/SequenceNumber.h>

#include <algorithm>
#include <exception>
#include <utility>

#include "fsdp/runtime/tensors.hpp"
#include "fsdp/schedule/schedule.hpp"
#include "fsdp/weights/written_weights.hpp"

namespace shoal::fsdp {

void Schedule::enter(UnitState& unit) {
  const std::lock_guard lock(mutex_);
  const std::size_t index = index_of(unit);
  // A device's autograd thread may not yet have let go of a backward that threw.
  while (!backwards_.empty() && !inside_backward()) abandon(*backwards_.back());

  Call call{.unit = index, .backward_depth = backwards_.size(), .grad_enabled = c10::GradMode::is_enabled()};
  call.outermost = calls_.empty() || calls_.back().backward_depth != call.backward_depth;
  call.recording = call.outermost ? begin_recording(/*lasting=*/backwards_.empty()) : calls_.back().recording;
  if (call.outermost) open_pass("forward");
  calls_.push_back(std::move(call));
  try {
    const PlainOps plain;
    begin_call(calls_.back());
  } catch (...) {
    end_call(/*failed=*/true);
    throw;
  }
  arm_touch_watch();
}

void Schedule::begin_call(Call& call) {
  if (call.outermost) {
    std::vector<std::size_t> scope;
    for (std::size_t unit = 0; unit < units_.size() && (call.unit == 0 || call.backward_depth == 0); ++unit) {
      if (call.unit == 0 || is_within(unit, call.unit)) scope.push_back(unit);
    }
    prepare(scope, /*forward=*/true);
  }
  if (calls_.size() == 1 && call.backward_depth == 0) following_last_order_ = call.unit == 0;

  const auto hold = [&](std::size_t unit) {
    call.holds.push_back(hold_for_forward(unit, call, at::sequence_number::peek()));
  };
  if (style_ == Calls::RootOnly && !any_gathered_) {
    if (call.outermost) call.recording->blanket = true;
    for (std::size_t unit = 0; unit < units_.size(); ++unit) hold(unit);
    return;
  }
  for (const auto& link : units_[call.unit]->borrowed) {
    if (const auto owner = link.lock()) hold(index_of(*owner));
  }
  hold(call.unit);
}

Schedule::Hold Schedule::hold_for_forward(std::size_t index, const Call& call, std::uint64_t node) {
  UnitState& unit = *units_[index];
  Entry& entry = entries_[index];
  if (!entry.prepared) prepare({&index, 1}, /*forward=*/true);
  unit.weights->make_present();

  if (entry.holds == 0 && call.backward_depth == 0) {
    if (unit.options.writes_weights) entry.before_writes = snapshot_weights(unit);
    const std::size_t position = order_.size();
    order_.push_back(index);
    following_last_order_ &= position < last_order_.size() && last_order_[position] == index;
    if (!unit.forward_prefetch.empty()) {
      prefetch(unit.forward_prefetch);
    } else if (unit.options.forward_prefetch && following_last_order_ && position + 1 < last_order_.size()) {
      prefetch(last_order_[position + 1]);
    }
  }
  ++entry.holds;
  return begin_span(index, call.recording, node, call.grad_enabled);
}

void Schedule::release_after_forward(const Hold& hold, bool failed) {
  UnitState& unit = *units_[hold.unit];
  Entry& entry = entries_[hold.unit];
  const bool backward_follows = end_span(hold) && !failed;
  // After a recomputation, the unit's backward is next.
  if (--entry.holds > 0 || !backwards_.empty()) return;

  if (const auto before = std::exchange(entry.before_writes, {}); !before.empty() && !failed) {
    merge_written_weights(unit, before, context_.collectives);
    await_shards(context_.streams.mark(StreamRole::Compute));
  }
  const bool reshards = unit.controls.reshard_after_forward.value_or(hold.unit != 0);
  if (reshards && style_ == Calls::EachUnit) unpin(hold.unit);
  if (unit.weights->resident() || entry.pin || (backward_follows && !reshards)) return;
  unit.weights->release(backward_follows);
}

void Schedule::end_call(bool failed) {
  Call call = std::move(calls_.back());
  calls_.pop_back();
  arm_touch_watch();
  call.holds.insert(call.holds.end(), call.touched.begin(), call.touched.end());

  std::exception_ptr error;
  for (auto hold = call.holds.rbegin(); hold != call.holds.rend(); ++hold) {
    try {
      const PlainOps plain;
      release_after_forward(*hold, failed || error);
    } catch (...) {
      if (!error) error = std::current_exception();
    }
  }
  if (calls_.empty() && call.backward_depth == 0) {
    if (call.unit == 0 && !failed) last_order_.swap(order_);
    order_.clear();
    // The step will be started again, and an optimizer's zero_grad cannot reach gradients that were never synced.
    if (failed && call.grad_enabled) discard_gradients();
  }
  if (call.outermost) {
    end_recording(call.recording);
    close_pass(failed || error);
  }
  if (error && !failed) std::rethrow_exception(error);
}

void Schedule::leave(UnitState& unit, bool failed) {
  const std::lock_guard lock(mutex_);
  const std::size_t index = index_of(unit);
  // A reset has ended the call already.
  if (std::ranges::find(calls_, index, &Call::unit) == calls_.end()) return;
  while (calls_.back().unit != index) end_call(/*failed=*/true);
  const std::exception_ptr cause = touch_watch_.take_error();
  end_call(failed || cause);
  if (cause) std::rethrow_exception(cause);
}

void Schedule::arm_touch_watch() {
  // Watching slows every op a little, and a unit with none inside it has no other unit's weights to reach.
  const auto call = std::ranges::find(calls_.rbegin(), calls_.rend(), std::size_t{0}, &Call::backward_depth);
  touch_watch_.set_armed(any_gathered_ && call != calls_.rend() && units_[call->unit]->has_children);
}

void Schedule::touch(std::span<const std::size_t> units) {
  const std::lock_guard lock(mutex_);
  const auto is_held = [&](std::size_t unit) { return entries_[unit].holds > 0; };
  if (calls_.empty() || !backwards_.empty() || std::ranges::all_of(units, is_held)) return;
  Call& call = calls_.back();
  // A custom function has made its node before its ops run, with grad mode off.
  std::uint64_t node = at::sequence_number::peek();
  if (!c10::GradMode::is_enabled() && node > call.recording->first_node) --node;
  const PlainOps plain;

  // Nothing says when a module returns. It has, once an op needs a unit that does not lie inside it.
  for (std::size_t position = call.touched.size(); position-- > 0;) {
    const Hold hold = call.touched[position];
    if (std::ranges::any_of(units, [&](std::size_t unit) { return is_within(unit, hold.unit); })) continue;
    call.touched.erase(call.touched.begin() + static_cast<std::ptrdiff_t>(position));
    release_after_forward(hold, /*failed=*/false);
  }
  for (const std::size_t unit : units) {
    std::vector<std::size_t> missing;
    for (std::optional<std::size_t> next = unit; next && !is_held(*next); next = entries_[*next].parent) {
      missing.insert(missing.begin(), *next);
    }
    for (const std::size_t next : missing) call.touched.push_back(hold_for_forward(next, call, node));
  }
}

}  // namespace shoal::fsdp
