#include <ATen/SequenceNumber.h>

#include <algorithm>
#include <exception>
#include <numeric>
#include <utility>

#include "fsdp/runtime/tensors.hpp"
#include "fsdp/schedule/schedule.hpp"

namespace shoal::fsdp {

/// One run of autograd over nodes of this root. Autograd's final callback owns it, so its end shows a failure too.
struct Schedule::Backward {
  explicit Backward(std::shared_ptr<Schedule> owner) : schedule(std::move(owner)) {}
  ~Backward() { schedule->abandon(*this); }
  Backward(const Backward&) = delete;
  Backward& operator=(const Backward&) = delete;

  std::shared_ptr<Schedule> schedule;
  std::vector<std::shared_ptr<Recording>> sources;
  std::vector<Step> steps;
  std::size_t next_step = 0;
  /// For each unit, the Hold steps that are still to come.
  std::vector<int> holds_left;
  std::vector<Hold> holds;
  /// With create_graph, backward makes nodes that use the weights in their turn.
  std::shared_ptr<Recording> recording;
  /// The lowest node so far. A higher one has come out of turn.
  std::uint64_t lowest_node = kStillOpen;
  bool one_thread = true;
  bool open = false;
  bool over = false;
  /// From before the first node, where nothing can be thrown.
  std::exception_ptr error;
};

namespace {

bool same_groups(const Mesh& a, const Mesh& b) {
  const auto backend = [](const std::optional<Group>& group) { return group ? group->backend().get() : nullptr; };
  return backend(a.shard) == backend(b.shard) && backend(a.replicas) == backend(b.replicas);
}

}  // namespace

void Schedule::plan(Backward& backward, const Graph& graph) const {
  std::vector<const Recording*> sources;
  const auto consider = [&](const std::shared_ptr<Recording>& recording) {
    if (!graph.has_operation_in(recording->thread, recording->first_node, recording->end_node)) return;
    backward.sources.push_back(recording);
    sources.push_back(recording.get());
    backward.one_thread &= recording->thread == sources.front()->thread;
  };
  std::ranges::for_each(recordings_, consider);
  std::ranges::for_each(recomputations_, consider);
  backward.steps = plan_backward(sources, /*reduce=*/graph.whole);

  if (!sources.empty() && std::ranges::all_of(sources, &Recording::blanket)) {
    std::unordered_map<const torch::autograd::Node*, std::size_t> owners;
    for (const Graph::Leaf& leaf : graph.leaves) {
      if (const auto owner = tensor_owners_.find(leaf.tensor); owner != tensor_owners_.end()) {
        owners[leaf.node] = owner->second;
      }
    }
    std::vector<std::uint64_t> last_use(units_.size(), kStillOpen);
    for (const Graph::Operation& operation : graph.operations) {
      for (const auto& edge : operation.node->next_edges()) {
        if (const auto owner = owners.find(edge.function.get()); owner != owners.end()) {
          last_use[owner->second] = std::min(last_use[owner->second], operation.number);
        }
      }
    }
    backward.steps = hasten_reductions(backward.steps, last_use);
  }
  backward.holds_left.assign(units_.size(), 0);
  for (const Step& step : backward.steps) backward.holds_left[step.unit] += step.action == Action::Hold ? 1 : 0;
}

void Schedule::on_backward(const Graph& graph) {
  const std::lock_guard lock(mutex_);
  if (retired_) return;
  const auto backward = std::make_shared<Backward>(shared_from_this());
  plan(*backward, graph);

  bool involved = !backward->steps.empty();
  std::function<void(void*)> overdue;
  const auto hook = [&](torch::autograd::Node* node, std::function<void(void*)> call) {
    if (node == graph.first) {
      overdue = std::move(call);
    } else {
      hook_node(*node, backward, std::move(call));
    }
  };
  for (const Graph::Operation& operation : graph.operations) {
    // Nodes of another device run on another thread, out of step, and read no weights.
    if (!involved || operation.node->device().type() != context_.device.type()) continue;
    hook(operation.node, [number = operation.number, thread = operation.thread](void* owner) {
      auto& self = *static_cast<Backward*>(owner);
      self.schedule->before_operation(self, number, thread);
    });
  }
  for (const Graph::Leaf& leaf : graph.leaves) {
    const auto entry = tensor_owners_.find(leaf.tensor);
    if (entry == tensor_owners_.end()) {
      if (backward->steps.empty()) continue;
      hook(leaf.node, [tensor = leaf.tensor](void* owner) {
        static_cast<Backward*>(owner)->schedule->before_foreign_accumulation(tensor);
      });
      continue;
    }
    involved = true;
    hook(leaf.node, [unit = entry->second](void* owner) {
      auto& self = *static_cast<Backward*>(owner);
      self.schedule->before_accumulation(self, unit);
    });
  }
  if (!involved) return;
  after_backward([backward] { backward->schedule->finish(*backward); });
  try {
    if (overdue) overdue(backward.get());
  } catch (...) {
    backward->error = std::current_exception();
  }
}

void Schedule::open(Backward& backward) {
  if (backward.error) std::rethrow_exception(backward.error);
  TORCH_CHECK(!backward.over, "The sharded model was reset, or used by another thread, during its backward.");
  if (std::exchange(backward.open, true)) return;
  if (c10::GradMode::is_enabled()) backward.recording = begin_recording(/*lasting=*/true);
  backwards_.push_back(&backward);
  open_pass("backward");
  if (backwards_.size() > 1) return;

  const PlainOps plain;
  std::vector<std::size_t> all(units_.size());
  std::iota(all.begin(), all.end(), 0);
  prepare(all, /*forward=*/false);
  for (const auto& unit : units_) unit->gradients.clear_decoys();
}

void Schedule::before_operation(Backward& backward, std::uint64_t number, std::uint64_t thread) {
  const std::lock_guard lock(mutex_);
  if (backward.error) std::rethrow_exception(backward.error);
  while (backward.next_step < backward.steps.size() && backward.steps[backward.next_step].node > number) {
    run_step(backward);
  }
  const bool in_turn = number < backward.lowest_node && backward.one_thread;
  backward.lowest_node = std::min(backward.lowest_node, number);
  if (in_turn) return;

  // It waited for another device, or was made on another thread. Its units stay until the end.
  for (const auto& recording : backward.sources) {
    for (std::size_t index = 0; recording->thread == thread && index < recording->spans.size(); ++index) {
      const Span span = recording->spans[index];
      if (!span.covers(number) || entries_[span.unit].holds > 0) continue;
      open(backward);
      const PlainOps plain;
      hold_for_backward(backward, span.unit);
    }
  }
}

void Schedule::before_accumulation(Backward& backward, std::size_t unit) {
  const std::lock_guard lock(mutex_);
  open(backward);
  units_[unit]->gradients.unreduced = true;
}

/// A loss may use a shard directly. Autograd then adds to the grad that a reduction may still be adding to.
void Schedule::before_foreign_accumulation(const c10::TensorImpl* tensor) {
  const std::lock_guard lock(mutex_);
  const auto is_it = [&](const Shard& shard) { return shard.parameter.unsafeGetTensorImpl() == tensor; };
  const auto has_it = [&](std::size_t unit) { return std::ranges::any_of(units_[unit]->store.shards(), is_it); };
  if (std::ranges::none_of(reduced_, has_it)) return;
  const PlainOps plain;
  reducer_.finish();
  Streams::block_host(context_.streams.mark(StreamRole::Reduce));  // order: autograd adds to a grad after its reduction
}

void Schedule::run_step(Backward& backward) {
  open(backward);
  const PlainOps plain;
  const Step step = backward.steps[backward.next_step++];
  const UnitState& unit = *units_[step.unit];
  const bool implicit = unit.backward_prefetch.empty();
  switch (step.action) {
    case Action::Hold:
      --backward.holds_left[step.unit];
      hold_for_backward(backward, step.unit);
      prefetch(unit.backward_prefetch);
      if (implicit && unit.options.backward_prefetch == BackwardPrefetch::Pre) prefetch_next(backward);
      break;
    case Action::Release:
      release_after_backward(backward, step.unit);
      if (implicit && unit.options.backward_prefetch == BackwardPrefetch::Post) prefetch_next(backward);
      break;
    case Action::Reduce:
      reduce(step.unit);
      break;
  }
}

void Schedule::hold_for_backward(Backward& backward, std::size_t index) {
  UnitState& unit = *units_[index];
  if (!entries_[index].prepared) prepare({&index, 1}, /*forward=*/true);
  if (unit.controls.unshard_in_backward) unit.weights->make_present();
  ++entries_[index].holds;
  backward.holds.push_back(begin_span(index, backward.recording, at::sequence_number::peek(), /*grad_enabled=*/true));
}

void Schedule::release_after_backward(Backward& backward, std::size_t index) {
  UnitState& unit = *units_[index];
  Entry& entry = entries_[index];
  const auto hold = std::ranges::find(backward.holds.rbegin(), backward.holds.rend(), index, &Hold::unit);
  end_span(*hold);
  backward.holds.erase(std::next(hold).base());
  if (--entry.holds > 0 || entry.pin || unit.weights->resident()) return;
  if (!unit.controls.reshard_after_backward && !unit.syncs_gradients()) return;

  const bool again = backward.holds_left[index] > 0;
  if (again) {
    const auto rest = std::span(backward.steps).subspan(backward.next_step);
    const bool next = std::ranges::find(rest, Action::Hold, &Step::action)->unit == index;
    if (next || !unit.controls.reshard_after_forward.value_or(index != 0)) return;
  }
  unit.weights->release(again);
}

void Schedule::prefetch_next(const Backward& backward) {
  if (!any_gathered_) return;
  for (const Step& step : std::span(backward.steps).subspan(backward.next_step)) {
    if (step.action != Action::Hold || entries_[step.unit].holds > 0) continue;
    if (units_[step.unit]->controls.unshard_in_backward) prefetch(step.unit);
    return;
  }
}

void Schedule::reduce(std::size_t index) {
  UnitState& unit = *units_[index];
  if (!unit.controls.requires_gradient_sync) return unit.gradients.set_aside();
  if (!entries_[index].prepared) prepare({&index, 1}, /*forward=*/true);
  if (std::ranges::find(reduced_, index) == reduced_.end()) reduced_.push_back(index);
  reducer_.start(unit);
}

void Schedule::publish_gradients() {
  // What no step covered: gradients from earlier backwards, and those that came out of turn.
  for (std::size_t index = units_.size(); index-- > 0;) {
    const UnitState& unit = *units_[index];
    if (unit.gradients.unreduced || (unit.gradients.has_partial() && unit.syncs_gradients())) reduce(index);
  }
  reducer_.finish();
  if (reduced_.empty()) return;

  const Streams& streams = context_.streams;
  const Marker reduced = streams.mark(StreamRole::Reduce);
  streams.wait(StreamRole::Compute, reduced);  // order: gradients are reduced before the optimizer reads them
  const auto is_offloaded = [&](std::size_t index) { return units_[index]->store.home() != context_.device; };
  const bool offloaded = std::ranges::any_of(reduced_, is_offloaded);
  if (offloaded) Streams::block_host(reduced);  // order: gradients have reached the host before it reads them

  usage_.check_earlier();
  std::erase_if(reduced_, [&](std::size_t index) { return !units_[index]->syncs_gradients(); });
  while (!reduced_.empty()) {
    const Mesh& mesh = units_[reduced_.front()]->mesh;
    std::vector<UnitState*> units;
    std::erase_if(reduced_, [&](std::size_t index) {
      if (same_groups(units_[index]->mesh, mesh)) units.push_back(units_[index].get());
      return same_groups(units_[index]->mesh, mesh);
    });
    const std::vector<bool> used = usage_.run(units);
    auto flag = used.begin();
    for (UnitState* unit : units) {
      for (std::size_t piece = 0; piece < unit->store.shards().size(); ++piece) {
        if (unit->gradients.publish(piece, *flag++)) hooks_due_.push_back(unit->store.shards()[piece].parameter);
      }
    }
  }
}

void Schedule::release_idle_weights(bool may_carry) {
  for (std::size_t index = 0; index < units_.size(); ++index) {
    UnitState& unit = *units_[index];
    Entry& entry = entries_[index];
    unpin(index);
    if (!unit.weights || unit.weights->resident() || entry.holds > 0) continue;
    entry.carried = may_carry && !unit.controls.reshard_after_backward && !unit.syncs_gradients();
    if (!entry.carried) unit.weights->release(/*backward_follows=*/false);
  }
}

void Schedule::leave_backward(Backward& backward) {
  for (const Hold& hold : std::exchange(backward.holds, {})) {
    end_span(hold);
    --entries_[hold.unit].holds;
  }
  if (backward.recording) end_recording(std::exchange(backward.recording, nullptr));
}

void Schedule::finish(Backward& backward) {
  const std::lock_guard lock(mutex_);
  try {
    open(backward);
    while (backward.next_step < backward.steps.size()) run_step(backward);
    leave_backward(backward);
    if (backwards_.size() == 1) {
      const PlainOps plain;
      publish_gradients();
      release_idle_weights(/*may_carry=*/true);
      recomputations_.clear();
      for (const auto& unit : units_) {
        if (style_ == Calls::RootOnly) unit->gradients.set_decoys();
      }
    }
  } catch (...) {
    abandon(backward);
    throw;
  }
  backward.over = true;
  std::erase(backwards_, &backward);
  close_pass(/*failed=*/false);
}

void Schedule::finish_gradients() {
  Backward backward(shared_from_this());
  const c10::NoGradGuard no_grad;
  finish(backward);
}

void Schedule::abandon(Backward& backward) noexcept {
  const std::lock_guard lock(mutex_);
  if (std::exchange(backward.over, true) || !backward.open) return;
  leave_backward(backward);
  std::erase(backwards_, &backward);
  if (backwards_.empty()) {
    recomputations_.clear();
    discard_gradients();
  }
  // Ranks may have failed at different points. The barrier that opens the next pass orders them.
  close_pass(/*failed=*/true, /*barrier=*/false);
}

void Schedule::discard_gradients() noexcept {
  try {
    const PlainOps plain;
    reducer_.finish();
    // The thread that cleans up need not be on the compute stream, so the host waits.
    Streams::block_host(
        context_.streams.mark(StreamRole::Reduce));  // order: a failed backward leaves no reduction running
    if (pass_depth_ > 0 && calls_.empty()) release_idle_weights(/*may_carry=*/false);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the group reports its failure again when used.
  }
  reduced_.clear();
  const auto is_waiting = [](const auto& unit) {
    return unit->gradients.has_set_aside() || unit->gradients.has_partial();
  };
  if (std::ranges::any_of(units_, is_waiting)) {
    TORCH_WARN("Shoal dropped the gradients that were accumulating without sync. Start the step again.");
  }
  for (const auto& unit : units_) unit->gradients.discard();
}

}  // namespace shoal::fsdp
