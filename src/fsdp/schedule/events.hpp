#pragma once

#include <cstdint>
#include <functional>

namespace shoal::fsdp {

/// Something that a program does to a schedule, and that may need the other ranks. A rank that has no microbatch runs
/// no program, so it is sent another rank's events and *replays* them.
struct Event {
  enum Kind : std::int64_t {
    // Of Forward.
    Enter,    ///< `value` is a Mode.
    Leave,    ///< `value` says whether the call failed, as a recomputation does once it has what it needs.
    Touch,    ///< `value` is how many nodes ago its hold begins.
    Untouch,  ///< `value` is its place among the touched.
    // Of Backward. `run` is a place among those that are open.
    Plan,   ///< A step of the next run. `value` is its Action.
    Begin,  ///< `value` says whether it follows a forward, and `unit` whether it makes a graph.
    TakeStep,
    HoldOutOfTurn,
    Accumulate,
    Finish,
  };
  enum Mode : std::int64_t { WithGrad, NoGrad, InFunction };

  Kind kind = Enter;
  std::int64_t unit = 0;
  std::int64_t value = 0;
  std::int64_t run = 0;
};

using Relay = std::function<void(const Event&)>;

}  // namespace shoal::fsdp
