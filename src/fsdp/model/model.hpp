#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <memory>
#include <vector>

#include "fsdp/model/unit.hpp"
#include "fsdp/schedule/calls.hpp"
#include "fsdp/schedule/events.hpp"
#include "shoal/fsdp/statistics.hpp"

namespace shoal::fsdp {

class Schedule;
class UnusedParts;

/// Runs a tree of units, and owns what they share: streams, buffers, the order of execution and the limit on gathers.
///
/// A language only brackets calls with enter and leave. Backward needs nothing from it, not even the outputs: the
/// autograd nodes that are made while a unit is held get that unit back when they run. Gradients reach the shards,
/// and the shards' post-accumulate hooks run, at the end of backward. Bad settings throw std::invalid_argument.
class Model {
 public:
  /// Has `root`, all that it contains or borrows from, and the rest of their earlier models, which must not be used
  /// again. So a model may grow one unit at a time.
  Model(const std::shared_ptr<Unit>& root, Calls calls);
  ~Model();
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  /// The root comes first.
  const Unit::List& units() const { return *units_; }
  /// A collective, before the first pass, once the shards have values. The units' settings are checked here.
  void start();
  bool is_started() const { return schedule_ != nullptr; }

  /// Calls nest, in any grad mode, also inside backward. The outermost is a pass. If enter throws, do not leave.
  void enter(Unit& unit);
  /// Also after the call threw, with `failed`: then it throws only an error of the engine that caused that one.
  void leave(Unit& unit, bool failed = false);
  /// Whether `tensor` is a weight or a view of one. A call that returns such a tensor should copy it before it leaves.
  bool is_weight(const at::Tensor& tensor) const;

  // The next six do nothing before the model has started.

  /// Forgets open calls, an unfinished backward and gradients that were not reduced. Local.
  void reset();
  /// Before all ranks write the shards of some units: puts those back, and if they have retained shared weights, waits
  /// until no rank reads them. The writes then need no copies.
  void before_writes(const Unit::List& units);
  /// Collectives. They bracket an optimizer's step, which may then run inside a call. Elsewhere they do nothing.
  void before_step();
  void after_step();
  /// The next backward hands `stepper` the units that it is done with. Set it to null afterwards.
  void set_stepper(Stepper stepper);
  /// Reduces the gradients that earlier backwards left unsynced, in the units that now require a sync.
  void finish_gradients();

  // These six serve Microbatches, once the model has started.

  /// Throws unless every unit is sharded or replicated over all `ranks`, in their order.
  void check_spans(int rank, int ranks) const;
  void begin_round();
  void end_rounds() noexcept;
  void set_relay(Relay relay);
  void replay(const Event& event);
  /// Between passes, with each shard's as a plain tensor, or an undefined one.
  void for_each_gradient(const std::function<void(const at::Tensor&)>& visit) const;

  /// The next pass's gathers wait for `event` instead of the whole compute stream.
  void set_post_optimizer_event(std::shared_ptr<c10::Event> event);
  /// On an accelerator, the stream on which shards are cast and brought to the device.
  c10::Stream cast_stream() const;
  Counters counters() const;
  /// A collective. Covers the time since the previous call.
  TimeSummary time_summary();

 private:
  Schedule& schedule() const;
  static std::vector<std::shared_ptr<ScheduledUnit>> states_of(const Unit::List& units);

  Calls calls_;
  std::shared_ptr<const Unit::List> units_;
  std::vector<Overlap*> overlaps_;
  std::shared_ptr<UnusedParts> unused_parts_;
  std::shared_ptr<Schedule> schedule_;
};

/// Which tensors were given the mark of unfilled.hpp, and which still have it. Each list has an entry for every shard
/// of some units, in order, and a last one for all other tensors.
struct Marks {
  std::vector<bool> given;
  std::vector<bool> left;
};

/// A collective, for when ranks have filled their shards on their own. Only some own a part of a small parameter, and
/// only some may have given marks, so it returns what any rank has. Ranks may also have drawn from different seeds, so
/// unless a mark is left and that is an error, the units that had any agree on their values.
Marks finish_initialisation(const Unit::List& units, const Marks& own, bool left_is_error);

}  // namespace shoal::fsdp
