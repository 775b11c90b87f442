#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "fsdp/autograd/backward_watch.hpp"
#include "fsdp/schedule/backward.hpp"
#include "fsdp/schedule/forward.hpp"
#include "fsdp/schedule/schedule_state.hpp"

namespace shoal::fsdp {

/// Runs the units of one root. It owns the parts that do the work, and takes their lock. Model describes the interface.
class Schedule final : public BackwardObserver, public std::enable_shared_from_this<Schedule> {
 public:
  Schedule(std::vector<std::shared_ptr<ScheduledUnit>> units, Calls calls) : state_(std::move(units), calls) {}
  ~Schedule() override;
  /// Takes the units from their earlier schedules, and starts to watch for backwards.
  void start();

  void enter(const ScheduledUnit& unit);
  void leave(const ScheduledUnit& unit, bool failed);
  bool is_weight(const at::Tensor& tensor);
  void reset();

  void unshard(ScheduledUnit& unit, bool async);
  void put_shards_back(ScheduledUnit& unit);
  void reshard(ScheduledUnit& unit);
  void unguard(std::vector<ScheduledUnit*> written);
  /// Checks that no pass is open, and drops what was made from the unit's shards.
  void prepare_for_writes(ScheduledUnit& unit);
  void before_step();
  void after_step();
  void set_stepper(Stepper stepper);
  void finish_gradients();
  void set_relay(Relay relay) { state_.relay = std::move(relay); }
  void replay(const Event& event);
  /// Abandons what a replay has left open.
  void end_replay();
  void set_after_backward(std::function<void()> action) { state_.after_backward = std::move(action); }
  void set_post_optimizer_event(Marker event) { state_.pass.set_post_optimizer_event(std::move(event)); }

  /// The unit's whole parameters have other storages.
  void note_weights(const ScheduledUnit& unit) { state_.units.note_weights(unit.index); }

  Context& context() { return state_.context; }
  const UnitTree& units() const { return state_.units; }

  std::function<void()> on_backward(const Graph& graph) override;

 private:
  std::unique_lock<std::recursive_mutex> lock_for(const ScheduledUnit& unit);
  std::shared_ptr<Backward> shared_backward() { return {shared_from_this(), &backward_}; }
  bool is_in_forward() const { return state_.pass.depth() > 0 && backward_.depth() == 0; }
  /// Whether a backward only adds to the gradients of retained weights, ahead of one that will reduce them.
  bool leave_for_later(const Graph& graph, const Recorder::Recordings& sources) noexcept;
  void retire(Schedule& successor);

  ScheduleState state_;
  Backward backward_{state_};
  Forward forward_{state_, backward_};
  bool retired_ = false;
  bool has_replayed_ = false;
  std::atomic<bool> next_backward_steps_ = false;
};

}  // namespace shoal::fsdp
