#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <memory>
#include <vector>

#include "fsdp/interface/unit.hpp"
#include "fsdp/schedule/calls.hpp"
#include "shoal/fsdp/statistics.hpp"

namespace shoal::fsdp {

class Schedule;

/// Runs a tree of units, and owns what they share: streams, buffers, the order of execution and the limit on gathers.
///
/// An adapter only brackets calls with enter and leave. Backward needs nothing from it, not even the outputs: the
/// autograd nodes that are made while a unit is held get that unit back when they run. Gradients reach the shards,
/// and the shards' post-accumulate hooks run, at the end of backward. Bad settings throw std::invalid_argument.
class Root {
 public:
  /// `units` starts with the root unit, and has all that it contains or borrows. Their settings are checked here.
  /// Units are taken over from earlier roots, which must not be used again.
  Root(std::vector<std::shared_ptr<Unit>> units, Calls calls);
  ~Root();
  Root(const Root&) = delete;
  Root& operator=(const Root&) = delete;

  /// Calls nest, in any grad mode, also inside backward. The outermost is a pass. If enter throws, do not leave.
  void enter(Unit& unit);
  /// Also after the call threw, with `failed`: then it throws only an error of the engine that caused that one.
  void leave(Unit& unit, bool failed = false);
  /// Whether `tensor` is a weight or a view of one. A call that returns such a tensor should copy it before it leaves.
  bool is_weight(const at::Tensor& tensor) const;
  /// Forgets open calls, an unfinished backward and gradients that were not reduced. Local.
  void reset();

  /// Before all ranks write the shards of some units: puts those back, and if they have retained shared weights, waits
  /// until no rank reads them. The writes then need no copies.
  void before_writes(const std::vector<std::shared_ptr<Unit>>& units);
  /// Collectives. They bracket an optimizer's step, which may then run inside a call. Elsewhere they do nothing.
  void before_step();
  void after_step();
  /// The next backward hands `stepper` the units that it is done with. Set it to null afterwards.
  void set_stepper(Stepper stepper);
  /// Reduces the gradients that earlier backwards left unsynced, in the units that now require a sync.
  void finish_gradients();
  /// The next pass's gathers wait for `event` instead of the whole compute stream.
  void set_post_optimizer_event(std::shared_ptr<c10::Event> event);

  /// On an accelerator, the stream on which shards are cast and brought to the device.
  c10::Stream cast_stream() const;
  Counters counters() const;
  /// A collective. Covers the time since the previous call.
  TimeSummary time_summary();

 private:
  std::shared_ptr<Schedule> schedule_;
};

}  // namespace shoal::fsdp
