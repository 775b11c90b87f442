#include "fsdp/schedule/forward.hpp"

#include <ATen/SequenceNumber.h>
#include <c10/core/AutogradState.h>

#include <algorithm>
#include <exception>
#include <utility>

#include "fsdp/autograd/recomputed_call.hpp"
#include "fsdp/runtime/tensors.hpp"
#include "fsdp/weights/written_weights.hpp"

namespace shoal::fsdp {
namespace {

/// The forward of a custom autograd function turns off both modes of differentiation, and no_grad only one.
bool inside_custom_function() {
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  return !state.get_grad_mode() && !state.get_fw_grad_mode() && !state.get_inference_mode();
}

}  // namespace

Forward::Forward(ScheduleState& state, const Backward& backward)
    : state_(state),
      units_(state.units),
      backward_(backward),
      touch_watch_(units_.storage_owners(), [this](std::span<const std::size_t> touched) { touch(touched); }) {}

void Forward::enter(const ScheduledUnit& unit) {
  state_.tell(
      Event::Enter, unit.index,
      c10::GradMode::is_enabled() ? Event::WithGrad : (inside_custom_function() ? Event::InFunction : Event::NoGrad));
  Call call{.unit = unit.index, .backward_depth = backward_.depth()};
  call.purpose = c10::GradMode::is_enabled() ? Purpose::Training : Purpose::Evaluation;
  call.in_function = call.backward_depth == 0 && inside_custom_function();
  call.outermost = calls_.empty() || calls_.back().backward_depth != call.backward_depth;
  if (call.outermost) {
    call.recording = state_.recorder.begin(call.backward_depth == 0 ? Occasion::Forward : Occasion::Recomputation);
    if (call.in_function) state_.recorder.include_function(*call.recording);
    state_.pass.open(Pass::Kind::Forward);
  } else {
    call.recording = calls_.back().recording;
  }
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

void Forward::begin_call(Call& call) {
  if (call.outermost && call.backward_depth == 0) {
    std::vector<std::size_t> scope;
    for (std::size_t unit = 0; unit < units_.size(); ++unit) {
      if (call.unit == 0 || units_.is_within(unit, call.unit)) scope.push_back(unit);
    }
    state_.pass.prepare(scope, call.purpose);
  }
  if (calls_.size() == 1 && call.backward_depth == 0) following_last_order_ = call.unit == 0;

  const auto hold_for_call = [&](ScheduledUnit& unit) {
    if (unit.phase != Phase::Summoned) call.holds.push_back(hold(unit, call, at::sequence_number::peek()));
  };
  if (state_.pass.calls() == Calls::RootOnly && !units_.any_transferred()) {
    if (call.outermost) call.recording->blanket = true;
    for (const auto& unit : units_) hold_for_call(*unit);
    return;
  }
  const std::optional<std::uint64_t> function = call.in_function ? state_.recorder.claim_function() : std::nullopt;
  for (const auto& link : units_[call.unit].borrowed) {
    const auto owner = link.lock();
    if (!owner) continue;
    TORCH_CHECK(units_.has(*owner), "This root does not run ", owner->title(), ".");
    for (ScheduledUnit* member : owner->with_companions()) hold_for_call(*member);
  }
  for (ScheduledUnit* member : units_[call.unit].with_companions()) hold_for_call(*member);
  for (const Hold& held : function ? call.holds : std::vector<Hold>()) {
    held.recording->spans[held.span].repeat = Span::Repeat{*function, units_[held.unit].trainable()};
  }
}

Hold Forward::hold(ScheduledUnit& unit, const Call& call, std::uint64_t node) {
  state_.pass.prepare(unit, call.backward_depth == 0 ? call.purpose : Purpose::Backward);
  unit.weights->make_present();
  state_.residency.end_prefetch(unit);
  if (unit.holds == 0 && call.backward_depth == 0) {
    unit.merge_requires_grad();
    if (unit.options.writes_weights) {
      units_.check_has_own_memory(unit);
      if (const auto parameter = unit.take_lost_write()) unit.refuse_write(*parameter);
      unit.before_writes = snapshot_weights(unit);
    }
    if (!unit.is_companion) prefetch_after(unit);
  }
  ++unit.holds;
  unit.was_called = true;
  return state_.recorder.begin_span(unit, call.recording, node, call.purpose == Purpose::Training);
}

void Forward::prefetch_after(const ScheduledUnit& unit) {
  const std::size_t position = order_.size();
  order_.push_back(unit.index);
  following_last_order_ &= position < last_order_.size() && last_order_[position] == unit.index;
  if (!unit.forward_prefetch.empty()) {
    state_.residency.prefetch(unit.forward_prefetch);
  } else if (unit.options.forward_prefetch && following_last_order_ && position + 1 < last_order_.size()) {
    state_.residency.prefetch(units_[last_order_[position + 1]]);
  }
}

void Forward::release(const Hold& held, bool failed) {
  ScheduledUnit& unit = units_[held.unit];
  const bool backward_follows = state_.recorder.end_span(unit, held) && !failed;
  --unit.holds;
  unit.awaits_backward |= backward_follows && held.with_grad && backward_.depth() == 0;
  const bool last = unit.holds == 0 && backward_.depth() == 0;
  const std::vector<at::Tensor> before = last ? std::exchange(unit.before_writes, {}) : std::vector<at::Tensor>();
  if (!failed && unit.accept_assignments()) units_.note_weights(unit.index);
  // After a recomputation, the unit's backward is next.
  if (!last) return;

  if (!before.empty() && !failed) {
    merge_written_weights(unit, before, state_.context.collectives);
    unit.store.watch_shards();
    state_.pass.await_shards(state_.context.streams.mark(StreamRole::Compute));
  }
  const bool keeps = unit.keeps_weights();
  if (state_.pass.calls() == Calls::EachUnit) {
    if (keeps) return;
    state_.residency.end_retention(unit);
  }
  if (unit.weights->resident() || unit.is_pinned() || (backward_follows && keeps)) return;
  unit.weights->release(backward_follows);
}

void Forward::end_call(bool failed) {
  Call call = std::move(calls_.back());
  calls_.pop_back();
  arm_touch_watch();
  call.holds.insert(call.holds.end(), call.touched.begin(), call.touched.end());

  std::exception_ptr error;
  for (auto held = call.holds.rbegin(); held != call.holds.rend(); ++held) {
    try {
      const PlainOps plain;
      release(*held, failed || error);
    } catch (...) {
      if (!error) error = std::current_exception();
    }
  }
  if (calls_.empty() && call.backward_depth == 0) {
    // Ranks must prefetch alike, so only a forward that all of them make sets the order.
    if (call.unit == 0 && !failed && !state_.pass.is_alone() && order_ != last_order_) {
      last_order_.swap(order_);
      state_.residency.expect_order(last_order_);
    }
    order_.clear();
  }
  if (call.outermost) {
    state_.recorder.end(call.recording);
    state_.pass.close(failed || error ? Outcome::Failed : Outcome::Done);
  }
  if (error && !failed) std::rethrow_exception(error);
}

void Forward::leave(const ScheduledUnit& unit, bool failed) {
  // A reset has ended the call already.
  if (std::ranges::find(calls_, unit.index, &Call::unit) == calls_.end()) return;
  try {
    state_.tell(Event::Leave, unit.index, failed ? 1 : 0);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the group reports its failure again when used.
  }
  while (calls_.back().unit != unit.index) end_call(/*failed=*/true);
  const std::exception_ptr cause = touch_watch_.take_error();
  end_call(failed || cause);
  if (cause) std::rethrow_exception(cause);
}

void Forward::abandon_all() {
  while (!calls_.empty()) end_call(/*failed=*/true);
  touch_watch_.take_error();
}

void Forward::arm_touch_watch() {
  // Watching slows every op a little, and a unit with none inside it has no other unit's weights to reach.
  const auto call = std::ranges::find(calls_.rbegin(), calls_.rend(), std::size_t{0}, &Call::backward_depth);
  touch_watch_.set_armed(units_.any_transferred() && call != calls_.rend() && units_[call->unit].has_children);
}

void Forward::touch(std::span<const std::size_t> touched) {
  const std::lock_guard lock(state_.mutex);
  const auto needs_no_hold = [&](std::size_t unit) {
    return units_[unit].holds > 0 || units_[unit].phase == Phase::Summoned;
  };
  if (calls_.empty() || backward_.depth() > 0) return;
  Call& call = calls_.back();
  std::optional<std::uint64_t> function = RecomputedCall::node();
  if (function < call.recording->first_node) function.reset();
  if (!function || std::exchange(call.function, function) != function) call.needed.clear();
  for (const std::size_t unit : touched) {
    if (std::ranges::count(call.needed, unit) == 0) call.needed.push_back(unit);
  }
  if (std::ranges::all_of(touched, needs_no_hold)) return;
  // A custom function has made its node before its ops run, with grad mode off.
  std::uint64_t node = at::sequence_number::peek();
  if (!c10::GradMode::is_enabled() && node > call.recording->first_node) --node;
  node = function.value_or(node);
  const PlainOps plain;

  // Nothing says when a module returns. It has, once an op needs a unit that does not lie inside it.
  for (std::size_t position = call.touched.size(); position-- > 0;) {
    const std::size_t leader = units_[call.touched[position].unit].leader().index;
    if (std::ranges::any_of(call.needed, [&](std::size_t unit) { return units_.is_within(unit, leader); })) continue;
    release_touched(position);
  }
  for (const std::size_t unit : touched) {
    std::vector<std::size_t> missing;
    for (std::optional<std::size_t> next = unit; next && !needs_no_hold(*next); next = units_.parent(*next)) {
      missing.insert(missing.begin(), *next);
    }
    for (const std::size_t next : missing) {
      for (ScheduledUnit* member : units_[next].with_companions()) {
        if (!needs_no_hold(member->index)) hold_touched(*member, node);
      }
    }
  }
}

void Forward::hold_touched(ScheduledUnit& unit, std::uint64_t node) {
  state_.tell(Event::Touch, unit.index, at::sequence_number::peek() - node);
  calls_.back().touched.push_back(hold(unit, calls_.back(), node));
}

void Forward::release_touched(std::size_t position) {
  state_.tell(Event::Untouch, 0, position);
  std::vector<Hold>& touched = calls_.back().touched;
  const Hold held = touched.at(position);
  touched.erase(touched.begin() + static_cast<std::ptrdiff_t>(position));
  release(held, /*failed=*/false);
}

void Forward::replay(const Event& event) {
  ScheduledUnit& unit = units_[event.unit];
  if (event.kind == Event::Leave) return leave(unit, event.value != 0);
  if (event.kind == Event::Enter) {
    const c10::AutoGradMode grad_mode(event.value == Event::WithGrad);
    const c10::AutoFwGradMode forward_mode(event.value != Event::InFunction);
    return enter(unit);
  }
  const PlainOps plain;
  event.kind == Event::Touch ? hold_touched(unit, at::sequence_number::peek() - event.value)
                             : release_touched(event.value);
}

}  // namespace shoal::fsdp
