#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "fsdp/schedule/backward.hpp"
#include "fsdp/schedule/schedule_state.hpp"
#include "fsdp/schedule/touch_watch.hpp"

namespace shoal::fsdp {

/// Follows the calls of a schedule's units: holds each while its code runs, and has those holds recorded.
class Forward {
 public:
  Forward(ScheduleState& state, const Backward& backward);

  void enter(const ScheduledUnit& unit);
  void leave(const ScheduledUnit& unit, bool failed);
  void abandon_all();
  void replay(const Event& event);

 private:
  struct Call {
    std::size_t unit = 0;
    /// Above zero in a recomputation.
    std::size_t backward_depth = 0;
    std::shared_ptr<Recording> recording;
    /// It made `recording`, and opened a pass.
    bool outermost = false;
    Purpose purpose = Purpose::Training;
    /// It comes from the forward of a custom autograd function, such as a reentrant checkpoint.
    bool in_function = false;
    std::vector<Hold> holds;
    /// The units whose weights its ops used without a call.
    std::vector<Hold> touched;
    /// The units that its latest op has used, or all ops of the RecomputedCall `function`.
    std::vector<std::size_t> needed;
    std::optional<std::uint64_t> function;
  };

  void begin_call(Call& call);
  void end_call(bool failed);
  Hold hold(ScheduledUnit& unit, const Call& call, std::uint64_t node);
  void prefetch_after(const ScheduledUnit& unit);
  void release(const Hold& held, bool failed);
  void touch(std::span<const std::size_t> touched);
  void hold_touched(ScheduledUnit& unit, std::uint64_t node);
  void release_touched(std::size_t position);
  void arm_touch_watch();

  ScheduleState& state_;
  UnitTree& units_;
  const Backward& backward_;
  TouchWatch touch_watch_;
  std::vector<Call> calls_;
  /// The units in the order in which this forward, and the last one, needed them.
  std::vector<std::size_t> order_;
  std::vector<std::size_t> last_order_;
  bool following_last_order_ = false;
};

}  // namespace shoal::fsdp
