#include "fsdp/schedule/backward.hpp"

#include <ATen/SequenceNumber.h>

#include <algorithm>
#include <exception>
#include <functional>
#include <unordered_map>
#include <utility>

#include "fsdp/runtime/tensors.hpp"
#include "fsdp/schedule/early_reductions.hpp"
#include "fsdp/schedule/early_steps.hpp"

namespace shoal::fsdp {

/// One run of autograd. Autograd's final callback owns it, so its end shows a failure too.
struct Backward::Run final : StepOrder::Follower {
  explicit Run(std::shared_ptr<Backward> backward) : owner(std::move(backward)) {}
  ~Run() override {
    for (FactoredReductions::Site& site : factored.sites()) site.tap.close();
    owner->abandon(*this);
  }
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;

  // The first step opens the pass, whatever the first node is: a loss may need the weights that a unit has kept.
  std::optional<std::uint64_t> due_before(std::optional<std::uint64_t> node) override {
    const std::lock_guard lock(owner->state_.mutex);
    if (state == State::Planned) return kStillOpen;
    const bool is_due = next_step < steps.size() && (!node || steps[next_step].node > *node);
    return is_due ? std::optional(steps[next_step].tick) : std::nullopt;
  }
  void take_step() override {
    const std::lock_guard lock(owner->state_.mutex);
    state == State::Planned ? owner->open(*this) : owner->run_step(*this);
  }
  void catch_up(std::optional<std::uint64_t> node) const {
    if (order) order->catch_up(owner->state_.context.device.type(), node);
  }
  bool will_reduce(std::size_t unit) const {
    const auto is_it = [&](const Step& step) { return step.action == Action::Reduce && step.unit == unit; };
    return std::ranges::any_of(std::span(steps).subspan(next_step), is_it);
  }

  enum class State : std::uint8_t { Planned, Open, Over };

  std::shared_ptr<Backward> owner;
  std::shared_ptr<StepOrder> order;
  State state = State::Planned;
  Recorder::Recordings sources;
  bool follows_forward = false;
  std::vector<Step> steps;
  EarlyReductions early;
  FactoredReductions factored;
  /// Plans `early_steps`, which needs the shards that only an open pass has.
  std::function<void()> plan_early_steps;
  EarlySteps early_steps;
  std::size_t next_step = 0;
  /// For each unit, the Hold steps that are still to come.
  std::vector<int> holds_left;
  std::vector<Hold> holds;
  /// With create_graph, backward makes nodes that use the weights in their turn.
  std::shared_ptr<Recording> recording;
  /// The lowest node so far. A higher one has come out of turn.
  std::uint64_t lowest_node = kStillOpen;
  bool one_thread = true;
  /// From before the first node, where nothing can be thrown.
  std::exception_ptr error;
};

namespace {

/// For each unit, the lowest node that sends a gradient to one of its whole parameters.
std::vector<std::uint64_t> last_uses(const Graph& graph, const UnitTree& units) {
  std::unordered_map<const torch::autograd::Node*, std::size_t> owners;
  for (const Graph::Leaf& leaf : graph.leaves) {
    if (const auto owner = units.owner_of(leaf.tensor)) owners[leaf.node] = *owner;
  }
  std::vector<std::uint64_t> last_use(units.size(), kStillOpen);
  for (const Graph::Operation& operation : graph.operations) {
    for (const auto& edge : operation.node->next_edges()) {
      if (const auto owner = owners.find(edge.function.get()); owner != owners.end()) {
        last_use[owner->second] = std::min(last_use[owner->second], operation.number);
      }
    }
  }
  return last_use;
}

void check_not_summoned(const ScheduledUnit& unit) {
  TORCH_CHECK(unit.phase != Phase::Summoned, "A backward cannot run through ", unit.title(), " while its full ",
              "parameters are summoned.");
}

}  // namespace

Backward::Backward(ScheduleState& state) : state_(state), units_(state.units) {}

void Backward::plan(Run& run, const Graph& graph, Recorder::Recordings recordings, bool may_step) const {
  run.sources = std::move(recordings);
  std::vector<const Recording*> sources;
  for (const auto& recording : run.sources) {
    sources.push_back(recording.get());
    run.follows_forward |= recording->occasion == Occasion::Forward;
    run.one_thread &= recording->thread == sources.front()->thread;
  }
  run.steps = plan_backward(sources, /*reduce=*/graph.whole, std::bind_front(&Graph::has_function, &graph));
  if (!sources.empty() && std::ranges::all_of(sources, &Recording::blanket)) {
    run.steps = hasten_reductions(run.steps, last_uses(graph, units_));
  }
  if (depth() == 0) {
    run.early = EarlyReductions(graph, units_, run.steps);
    run.factored.plan(graph, units_, run.steps);
  }
  if (may_step && state_.pass.depth() == 0) {
    std::vector<const c10::TensorImpl*> leaves(graph.leaves.size());
    std::ranges::transform(graph.leaves, leaves.begin(), &Graph::Leaf::tensor);
    // The numbers of different threads say nothing about the order in which their nodes run.
    auto last_use = run.one_thread ? last_uses(graph, units_) : std::vector<std::uint64_t>(units_.size());
    run.plan_early_steps = [this, &run, leaves, sources, last_use] {
      run.early_steps.plan(leaves, units_, run.steps, sources, last_use);
    };
  }
  run.holds_left.assign(units_.size(), 0);
  for (const Step& step : run.steps) run.holds_left[step.unit] += step.action == Action::Hold ? 1 : 0;
}

std::function<void()> Backward::follow(std::shared_ptr<Backward> self, const Graph& graph, Recorder::Recordings sources,
                                       bool may_step) {
  const auto run = std::make_shared<Run>(std::move(self));
  Backward& backward = *run->owner;
  backward.plan(*run, graph, std::move(sources), may_step);

  bool involved = !run->steps.empty();
  NodeCall overdue;
  const auto hook = [&](torch::autograd::Node* node, auto action, std::uint64_t number = kStillOpen) {
    const auto call = [action, number](void* hooked, const auto& /*gradients*/) {
      Run& running = *static_cast<Run*>(hooked);
      if (number != kStillOpen) running.catch_up(number);
      const std::lock_guard lock(running.owner->state_.mutex);
      action(*running.owner, running);
    };
    if (node == graph.first) {
      overdue = call;
    } else {
      hook_node(*node, run, call);
    }
  };
  for (const Graph::Operation& operation : graph.operations) {
    // Nodes of another device run on another thread, out of step, and read no weights.
    if (!involved || operation.node->device().type() != backward.state_.context.device.type()) continue;
    hook(
        operation.node,
        [number = operation.number, thread = operation.thread](Backward& owner, Run& running) {
          owner.before_operation(running, number, thread);
        },
        operation.number);
  }
  for (const Graph::Leaf& leaf : graph.leaves) {
    if (const auto unit = backward.units_.owner_of(leaf.tensor)) {
      involved = true;
      hook(leaf.node,
           [index = *unit](Backward& owner, Run& running) { owner.before_accumulation(running, owner.units_[index]); });
    } else if (!run->steps.empty()) {
      hook(leaf.node, [tensor = leaf.tensor](Backward& owner, Run& /*running*/) {
        owner.state_.gradients.before_accumulation_into(tensor);
      });
    }
  }
  for (FactoredReductions::Site& site : run->factored.sites()) {
    hook_node(site.tap.node(), run, [&site](void* hooked, const auto& gradients) {
      Run& running = *static_cast<Run*>(hooked);
      running.owner->before_site(running, site, gradients.front());
    });
    hook_after_node(site.tap.node(), run, [&site](void* /*run*/, const auto& /*gradients*/) { site.tap.close(); });
  }
  if (!involved) return {};
  run->order = graph.order;
  graph.order->add(run, backward.state_.context.device.type());
  after_backward([run] { run->owner->finish(*run); });
  return [run, overdue] {
    try {
      if (overdue) overdue(run.get(), {});
    } catch (...) {
      run->error = std::current_exception();
    }
  };
}

void Backward::open(Run& run) {
  if (run.error) std::rethrow_exception(run.error);
  TORCH_CHECK(run.state != Run::State::Over,
              "The sharded model was reset, or used by another thread, during its backward.");
  if (std::exchange(run.state, Run::State::Open) == Run::State::Open) return;
  for (const Step& step : run.steps) state_.tell(Event::Plan, step.unit, static_cast<std::uint64_t>(step.action));
  state_.tell(Event::Begin, c10::GradMode::is_enabled() ? 1 : 0, run.follows_forward ? 1 : 0);
  if (c10::GradMode::is_enabled()) run.recording = state_.recorder.begin(Occasion::Backward);
  runs_.push_back(&run);
  state_.pass.open(Pass::Kind::Backward);
  if (depth() > 1) return;

  const PlainOps plain;
  state_.gradients.begin();
  std::vector<std::size_t> ever_used;
  for (const auto& unit : units_) {
    if (unit->weights) ever_used.push_back(unit->index);
  }
  // A loss that used only what an evaluation has kept may be one of several.
  std::vector<ScheduledUnit*> kept;
  for (const auto& unit : units_) {
    if (!run.follows_forward && unit->retention == Retention::Kept && !unit->awaits_backward)
      kept.push_back(unit.get());
    unit->awaits_backward |= run.follows_forward;
  }
  state_.pass.prepare(ever_used, Purpose::Backward);
  for (ScheduledUnit* unit : kept) {
    unit->weights->make_present();
    unit->retention = Retention::Kept;
  }
  for (const auto& unit : units_) {
    if (unit->phase != Phase::Running) continue;
    unit->decoys.take(/*takes_gradients=*/true);
    unit->gradients.expect();
  }
  check_same_shards(run);
  run.early.agree_on(run.steps, units_, state_.context.collectives);
  run.factored.agree(units_, state_.context.collectives);
  if (run.plan_early_steps) run.plan_early_steps();
  run.early_steps.agree(units_, state_.context.collectives);
  state_.gradients.join_small_reductions(run.steps);
  // What came after the forward may have used the weights that units kept, which another backward may have released.
  for (const Step& step : state_.pass.calls() == Calls::EachUnit ? run.steps : std::span<const Step>()) {
    const ScheduledUnit& unit = units_[step.unit];
    const bool is_wanted = step.action == Action::Hold && unit.keeps_weights() && unit.controls.unshard_in_backward;
    if (is_wanted && unit.phase == Phase::Running) unit.weights->make_present();
  }
}

void Backward::check_same_shards(const Run& run) const {
  for (const auto& recording : run.sources) {
    for (const Span& span : recording->spans) {
      const ShardStore& store = units_[span.unit].store;
      if (!span.needs_backward() || span.shards == store.identities()) continue;
      for (std::size_t piece = 0; piece < store.shards().size(); ++piece) {
        TORCH_CHECK(*(*span.shards)[piece] == *(*store.identities())[piece], "Parameter '",
                    name_of(store.shards()[piece]), "' was replaced, cast or given other data between a forward and ",
                    "its backward, which needs the tensor that the forward used. Put that back first, or run the ",
                    "forward again.");
      }
    }
  }
}

void Backward::before_operation(Run& run, std::uint64_t number, std::uint64_t thread) {
  if (run.error) std::rethrow_exception(run.error);
  const bool in_turn = number < run.lowest_node && run.one_thread;
  run.lowest_node = std::min(run.lowest_node, number);
  if (in_turn) return;

  // It waited for another device, or was made on another thread. Its units stay until the end.
  for (const auto& recording : run.sources) {
    for (std::size_t index = 0; recording->thread == thread && index < recording->spans.size(); ++index) {
      ScheduledUnit& unit = units_[recording->spans[index].unit];
      if (!recording->spans[index].covers(number) || unit.holds > 0) continue;
      open(run);
      tell(Event::HoldOutOfTurn, run, unit.index);
      const PlainOps plain;
      hold(run, unit);
    }
  }
}

void Backward::before_accumulation(Run& run, ScheduledUnit& unit) {
  open(run);
  check_not_summoned(unit);
  if (!std::exchange(unit.gradients.unreduced, true)) state_.tell(Event::Accumulate, unit.index);
}

void Backward::before_site(Run& run, FactoredReductions::Site& site, const at::Tensor& gradient) {
  const std::lock_guard lock(state_.mutex);
  open(run);
  ScheduledUnit& unit = units_[site.unit];
  if (!site.is_agreed || !may_factor(unit, site.piece)) return;
  check_not_summoned(unit);
  const Tap::Factors factors = site.tap.open(gradient);
  const PlainOps plain;
  state_.gradients.reduce_factored(unit, site.piece, factors);
}

void Backward::run_step(Run& run) {
  open(run);
  tell(Event::TakeStep, run);
  const Step step = run.steps[run.next_step++];
  ScheduledUnit& unit = units_[step.unit];
  const auto reduces_later = [&](const Run* outer) { return outer != &run && outer->will_reduce(step.unit); };
  if (step.action == Action::Reduce && std::ranges::any_of(runs_, reduces_later)) return;
  if (step.action == Action::Reduce && run.early_steps.includes(unit)) {
    return state_.gradients.reduce_and_step(unit);
  }
  const PlainOps plain;
  const bool implicit = unit.leader().backward_prefetch.empty();
  switch (step.action) {
    case Action::Hold:
      --run.holds_left[step.unit];
      hold(run, unit);
      state_.residency.prefetch(unit.backward_prefetch);
      if (implicit && unit.options.backward_prefetch == BackwardPrefetch::Pre) prefetch_next(run);
      break;
    case Action::Release:
      release(run, unit);
      if (implicit && unit.options.backward_prefetch == BackwardPrefetch::Post) prefetch_next(run);
      break;
    case Action::Reduce:
      state_.gradients.reduce(unit, step.joins_next);
      break;
    case Action::ReduceEarly:
      state_.gradients.reduce_early(unit, step.pieces);
      break;
  }
}

void Backward::hold(Run& run, ScheduledUnit& unit) {
  check_not_summoned(unit);
  state_.pass.prepare(unit, Purpose::Backward);
  if (unit.controls.unshard_in_backward) unit.weights->make_present();
  state_.residency.end_prefetch(unit);
  ++unit.holds;
  run.holds.push_back(state_.recorder.begin_span(unit, run.recording, at::sequence_number::peek(), true));
}

void Backward::release(Run& run, ScheduledUnit& unit) {
  const auto held = std::ranges::find(run.holds.rbegin(), run.holds.rend(), unit.index, &Hold::unit);
  state_.recorder.end_span(unit, *held);
  run.holds.erase(std::next(held).base());
  if (--unit.holds > 0 || unit.is_pinned() || unit.weights->resident()) return;
  if (unit.is_used_ahead && unit.keeps_weights()) return;
  if (!unit.controls.reshard_after_backward && !unit.syncs_gradients()) return;

  const bool again = run.holds_left[unit.index] > 0;
  if (again) {
    const auto rest = std::span(run.steps).subspan(run.next_step);
    const bool next = std::ranges::find(rest, Action::Hold, &Step::action)->unit == unit.index;
    if (next || !unit.reshards_after_forward()) return;
  }
  unit.weights->release(again);
}

void Backward::prefetch_next(const Run& run) {
  if (!units_.any_transferred()) return;
  for (const Step& step : std::span(run.steps).subspan(run.next_step)) {
    ScheduledUnit& unit = units_[step.unit];
    if (step.action != Action::Hold || unit.holds > 0) continue;
    if (unit.controls.unshard_in_backward) state_.residency.prefetch(unit);
    return;
  }
}

void Backward::leave(Run& run) {
  for (const Hold& held : std::exchange(run.holds, {})) {
    state_.recorder.end_span(units_[held.unit], held);
    --units_[held.unit].holds;
  }
  if (run.recording) state_.recorder.end(std::exchange(run.recording, nullptr));
}

void Backward::finish(Run& run) {
  std::unique_lock lock(state_.mutex, std::defer_lock);
  try {
    run.catch_up(std::nullopt);
    lock.lock();
    open(run);
    tell(Event::Finish, run);
    leave(run);
    if (depth() == 1) {
      const PlainOps plain;
      state_.gradients.publish();
      state_.residency.release_idle(/*may_carry=*/true);
      state_.recorder.forget_recomputations();
      for (const auto& unit : units_) {
        // A recomputation repeats the writes that its forward has merged.
        if (unit->options.writes_weights) unit->forget_writes();
      }
    }
  } catch (...) {
    abandon(run);
    throw;
  }
  run.state = Run::State::Over;
  std::erase(runs_, &run);
  state_.pass.close(Outcome::Done);
  if (runs_.empty() && state_.pass.depth() > 0) state_.pass.deliver_now();
  if (runs_.empty() && state_.after_backward) state_.after_backward();
}

void Backward::run_empty(std::shared_ptr<Backward> self) {
  Run run(std::move(self));
  const c10::NoGradGuard no_grad;
  run.owner->finish(run);
}

void Backward::tell(Event::Kind kind, const Run& run, std::size_t unit) const {
  state_.tell(kind, unit, 0, std::ranges::find(runs_, &run) - runs_.begin());
}

void Backward::replay(std::shared_ptr<Backward> self, const Event& event) {
  Backward& backward = *self;
  if (event.kind == Event::Accumulate) return void(backward.units_[event.unit].gradients.unreduced = true);
  const bool is_new = event.kind == Event::Plan || event.kind == Event::Begin;
  if (is_new && backward.replayed_.size() == backward.depth()) {
    backward.replayed_.push_back(std::make_shared<Run>(std::move(self)));
    backward.replayed_.back()->holds_left.assign(backward.units_.size(), 0);
  }
  const std::shared_ptr<Run> run = is_new ? backward.replayed_.back() : backward.replayed_.at(event.run);
  const c10::AutoGradMode grad_mode(event.kind == Event::Begin && event.unit != 0);
  if (event.kind == Event::Plan) {
    const Step& step =
        run->steps.emplace_back(Step{static_cast<Action>(event.value), static_cast<std::size_t>(event.unit)});
    run->holds_left[step.unit] += step.action == Action::Hold ? 1 : 0;
  } else if (event.kind == Event::Begin) {
    run->follows_forward = event.value != 0;
    backward.open(*run);
  } else if (event.kind == Event::TakeStep) {
    backward.run_step(*run);
  } else if (event.kind == Event::HoldOutOfTurn) {
    const PlainOps plain;
    backward.hold(*run, backward.units_[event.unit]);
  } else {
    std::erase(backward.replayed_, run);
    backward.finish(*run);
  }
}

void Backward::abandon(Run& run) noexcept {
  const std::lock_guard lock(state_.mutex);
  if (std::exchange(run.state, Run::State::Over) != Run::State::Open) return;
  leave(run);
  std::erase(runs_, &run);
  if (runs_.empty()) {
    state_.recorder.forget_recomputations();
    state_.gradients.abandon();
    try {
      const PlainOps plain;
      if (state_.pass.depth() == 1) state_.residency.release_idle(/*may_carry=*/false);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the group reports its failure again when used.
    }
  }
  // Ranks may have failed at different points. The barrier that opens the next pass orders them.
  state_.pass.close(Outcome::Abandoned);
}

void Backward::abandon_all() noexcept {
  while (!runs_.empty()) abandon(*runs_.back());
  replayed_.clear();
}

}  // namespace shoal::fsdp
