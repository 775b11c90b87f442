#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "fsdp/autograd/backward_watch.hpp"
#include "fsdp/schedule/factored_reductions.hpp"
#include "fsdp/schedule/schedule_state.hpp"

namespace shoal::fsdp {

/// Follows autograd through the nodes that a schedule's forwards made: holds each unit while they need its weights, and
/// reduces its gradients after the last. Backwards nest, as with reentrant activation checkpointing.
class Backward {
 public:
  explicit Backward(ScheduleState& state);

  /// Hooks the nodes of a backward that is about to start. `self` keeps this object alive until it ends. The result is
  /// that of BackwardObserver::on_backward.
  static std::function<void()> follow(std::shared_ptr<Backward> self, const Graph& graph, Recorder::Recordings sources,
                                      bool may_step);
  /// A backward with no nodes, which reduces what earlier ones left unsynced.
  static void run_empty(std::shared_ptr<Backward> self);
  static void replay(std::shared_ptr<Backward> self, const Event& event);
  /// How many are running.
  std::size_t depth() const { return runs_.size(); }
  void abandon_all() noexcept;

 private:
  struct Run;

  void plan(Run& run, const Graph& graph, Recorder::Recordings recordings, bool may_step) const;
  void open(Run& run);
  void tell(Event::Kind kind, const Run& run, std::size_t unit = 0) const;
  void check_same_shards(const Run& run) const;
  void before_operation(Run& run, std::uint64_t number, std::uint64_t thread);
  void before_accumulation(Run& run, ScheduledUnit& unit);
  void before_site(Run& run, FactoredReductions::Site& site, const at::Tensor& gradient);
  void run_step(Run& run);
  void hold(Run& run, ScheduledUnit& unit);
  void release(Run& run, ScheduledUnit& unit);
  void prefetch_next(const Run& run);
  void leave(Run& run);
  void finish(Run& run);
  void abandon(Run& run) noexcept;

  ScheduleState& state_;
  UnitTree& units_;
  /// Outermost first.
  std::vector<Run*> runs_;
  /// Those that no autograd owns. The last may still be planned.
  std::vector<std::shared_ptr<Run>> replayed_;
};

}  // namespace shoal::fsdp
