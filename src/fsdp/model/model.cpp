#include "fsdp/model/model.hpp"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "fsdp/model/unused_parts.hpp"
#include "fsdp/runtime/agreement.hpp"
#include "fsdp/runtime/heap.hpp"
#include "fsdp/runtime/tensors.hpp"
#include "fsdp/schedule/schedule.hpp"
#include "fsdp/unit/settings.hpp"

namespace shoal::fsdp {

Model::Model(const std::shared_ptr<Unit>& root, Calls calls) : calls_(calls) {
  Unit::List units;
  std::unordered_set<const Unit*> seen;
  const std::function<void(const std::shared_ptr<Unit>&)> add = [&](const std::shared_ptr<Unit>& unit) {
    if (seen.contains(unit.get())) return;
    const auto earlier = unit->model_.lock();
    for (const auto& each : earlier ? *earlier : Unit::List{unit}) {
      if (seen.insert(each.get()).second) units.push_back(each);
    }
    std::ranges::for_each(unit->children_, add);
    std::ranges::for_each(unit->lenders_, add);
  };
  add(root);
  units_ = std::make_shared<const Unit::List>(std::move(units));
  for (const auto& unit : *units_) {
    unit->model_ = units_;
    for (Overlap& overlap : unit->overlaps_) overlaps_.push_back(&overlap);
  }
  if (!overlaps_.empty()) tie_overlaps(overlaps_, states_of(*units_));
}

Model::~Model() = default;

std::vector<std::shared_ptr<ScheduledUnit>> Model::states_of(const Unit::List& units) {
  std::vector<std::shared_ptr<ScheduledUnit>> states;
  for (const auto& unit : units) std::ranges::move(unit->states(), std::back_inserter(states));
  return states;
}

void Model::start() {
  if (schedule_) return;
  std::vector<NamedOptions> settings;
  for (const auto& unit : units()) settings.push_back({unit->name(), unit->options()});
  check_shared_settings(settings);
  check_tied_alike(overlaps_, units().front()->leader());
  for (const auto& unit : units()) {
    std::ranges::for_each(unit->groups_, &ParameterGroup::start_codecs);
    unit->link();
  }
  const auto states = states_of(units());
  unused_parts_ = std::make_shared<UnusedParts>(states);
  auto schedule = std::make_shared<Schedule>(states, calls_);
  schedule->set_after_backward([parts = unused_parts_] { parts->give_zeros(); });
  schedule->start();
  schedule_ = std::move(schedule);
  trim_heap();
}

Schedule& Model::schedule() const {
  TORCH_CHECK(schedule_, "The model has not started.");
  return *schedule_;
}

void Model::enter(Unit& unit) {
  if (!overlaps_.empty() && c10::GradMode::is_enabled() && !unit.is_running()) check_overlaps(overlaps_);
  schedule().enter(unit.leader());
}

void Model::leave(Unit& unit, bool failed) { schedule().leave(unit.leader(), failed); }

bool Model::is_weight(const at::Tensor& tensor) const { return schedule().is_weight(tensor); }

void Model::reset() {
  if (schedule_) schedule_->reset();
}

void Model::before_writes(const Unit::List& units) {
  if (!schedule_) return;
  std::vector<ScheduledUnit*> written;
  for (const auto& state : states_of(units)) written.push_back(state.get());
  schedule_->unguard(std::move(written));
}

void Model::before_step() {
  if (schedule_) schedule_->before_step();
}

void Model::after_step() {
  if (schedule_) schedule_->after_step();
}

void Model::set_stepper(Stepper stepper) {
  if (!schedule_) return;
  unused_parts_->forget_stepped();
  if (!stepper) return schedule_->set_stepper(nullptr);
  schedule_->set_stepper([stepper = std::move(stepper), parts = unused_parts_](const std::vector<at::Tensor>& shards) {
    stepper(shards);
    parts->note_stepped(shards);
  });
}

void Model::finish_gradients() {
  if (schedule_) schedule_->finish_gradients();
}

void Model::check_spans(int rank, int ranks) const {
  for (const auto& unit : schedule().units()) {
    const UnitGroups& mesh = unit->mesh;
    TORCH_CHECK_VALUE(mesh.shard_size() * mesh.replica_count() == ranks && mesh.data_size() == ranks &&
                          mesh.replica_rank() * mesh.shard_size() + mesh.shard_rank() == rank,
                      "microbatches needs every unit to be sharded or replicated over all ", ranks, " ranks, in their ",
                      "order, and ", unit->title(), " is not. Tensor, expert and pipeline parallelism are outside it.");
    TORCH_CHECK_VALUE(!unit->options.writes_weights, "microbatches does not take writes_weights, which ", unit->title(),
                      " has: a microbatch would see other weights on other numbers of ranks.");
    TORCH_CHECK(!unit->gradients.has_unsynced(), "microbatches found gradients of ", unit->title(),
                " that wait for a sync.");
  }
}

void Model::begin_round() {
  for (const auto& unit : schedule().units()) {
    unit->controls.sums_in_order = true;
    unit->gradients.begin_round();
  }
}

void Model::end_rounds() noexcept {
  schedule_->set_relay(nullptr);
  for (const auto& unit : schedule_->units()) unit->controls.sums_in_order = false;
  try {
    schedule_->end_replay();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the error that cut the replay off is on its way.
  }
}

void Model::set_relay(Relay relay) { schedule().set_relay(std::move(relay)); }

void Model::replay(const Event& event) { schedule().replay(event); }

void Model::for_each_gradient(const std::function<void(const at::Tensor&)>& visit) const {
  const PlainOps plain;
  for (const auto& unit : schedule().units()) {
    const CurrentShards current(*unit);
    for (std::size_t piece = 0; piece < unit->store.shards().size(); ++piece) visit(unit->gradients.of_shard(piece));
  }
}

void Model::set_post_optimizer_event(std::shared_ptr<c10::Event> event) {
  schedule().set_post_optimizer_event(std::move(event));
}

c10::Stream Model::cast_stream() const {
  const Streams& streams = schedule().context().streams;
  TORCH_CHECK(streams.exist(), "The CPU has no streams.");
  return streams.stream(StreamRole::Cast);
}

Counters Model::counters() const { return schedule().context().counters; }

TimeSummary Model::time_summary() {
  const PlainOps plain;
  return schedule().context().collectives.summarize(schedule_->units()[0].mesh);
}

Marks finish_initialisation(const Unit::List& units, const Marks& own, bool left_is_error) {
  std::vector<Group> groups;
  for (const auto& unit : units) unit->list_groups(groups);
  const auto merge = [&](const std::vector<bool>& flags) {
    return on_any_rank(flags, groups, units.at(0)->options().device.value(), "look for tensors without values");
  };
  const auto has_any = [](auto first, auto last) { return std::find(first, last, true) != last; };
  Marks all{merge(own.given), own.left};
  if (!has_any(all.given.begin(), all.given.end())) return all;
  all.left = merge(own.left);
  if (left_is_error && has_any(all.left.begin(), all.left.end())) return all;
  auto next = all.given.begin();
  for (const auto& unit : units) {
    const auto first = std::exchange(next, next + static_cast<std::ptrdiff_t>(unit->shard_count()));
    if (has_any(first, next) && !unit->is_summoned()) unit->agree_on_values();
  }
  return all;
}

}  // namespace shoal::fsdp
