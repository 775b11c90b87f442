#include "fsdp/interface/root.hpp"

#include <algorithm>
#include <utility>

#include "fsdp/runtime/heap.hpp"
#include "fsdp/runtime/tensors.hpp"
#include "fsdp/schedule/schedule.hpp"
#include "fsdp/unit/settings.hpp"

namespace shoal::fsdp {

Root::Root(std::vector<std::shared_ptr<Unit>> units, Calls calls) {
  TORCH_CHECK(!units.empty(), "A root needs a unit.");
  std::vector<std::shared_ptr<ScheduledUnit>> states;
  std::vector<NamedOptions> settings;
  for (const auto& unit : units) {
    states.push_back(unit->state_);
    settings.push_back({unit->name(), unit->options()});
  }
  check_shared_settings(settings);
  schedule_ = std::make_shared<Schedule>(std::move(states), calls);
  schedule_->start();
  trim_heap();
}

Root::~Root() = default;

void Root::enter(Unit& unit) { schedule_->enter(*unit.state_); }

void Root::leave(Unit& unit, bool failed) { schedule_->leave(*unit.state_, failed); }

bool Root::is_weight(const at::Tensor& tensor) const { return schedule_->is_weight(tensor); }

void Root::reset() { schedule_->reset(); }

void Root::before_writes(const std::vector<std::shared_ptr<Unit>>& units) {
  std::vector<ScheduledUnit*> states(units.size());
  std::ranges::transform(units, states.begin(), [](const auto& unit) { return unit->state_.get(); });
  schedule_->unguard(std::move(states));
}

void Root::before_step() { schedule_->before_step(); }

void Root::after_step() { schedule_->after_step(); }

void Root::set_stepper(Stepper stepper) { schedule_->set_stepper(std::move(stepper)); }

void Root::finish_gradients() { schedule_->finish_gradients(); }

void Root::set_post_optimizer_event(std::shared_ptr<c10::Event> event) {
  schedule_->set_post_optimizer_event(std::move(event));
}

c10::Stream Root::cast_stream() const {
  const Streams& streams = schedule_->context().streams;
  TORCH_CHECK(streams.exist(), "The CPU has no streams.");
  return streams.stream(StreamRole::Cast);
}

Counters Root::counters() const { return schedule_->context().counters; }

TimeSummary Root::time_summary() {
  const PlainOps plain;
  return schedule_->context().collectives.summarize(schedule_->units()[0].mesh);
}

}  // namespace shoal::fsdp
