#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "fsdp/runtime/context.hpp"
#include "fsdp/schedule/calls.hpp"
#include "fsdp/schedule/residency.hpp"
#include "fsdp/schedule/unit_tree.hpp"

namespace shoal::fsdp {

enum class Outcome : std::uint8_t {
  Done,
  Failed,     ///< An exception is on its way, so closing throws no other.
  Abandoned,  ///< The same, and other ranks may be anywhere, so closing does not communicate.
};

/// The time in which the engine owns the shards: an outermost call, a backward, or an explicit unshard. A pass that
/// opens inside another joins it.
///
/// A unit is prepared before its first use in a pass, which takes in what the user has done to its tensors. Closing
/// the pass hands on, or refuses, what was done to them meanwhile. Ranks write their shards between passes without
/// notice, so where weights are shared a barrier follows the preparing, and another ends the pass. Between hosts
/// the first also finds out which shards have changed, and those are sent before the pass ends.
///
/// A pass whose units all have retained their weights, and may run alone, uses those and needs no other rank.
class Pass {
 public:
  Pass(UnitTree& units, Context& context, Residency& residency, Calls calls)
      : units_(units), context_(context), residency_(residency), calls_(calls) {}

  Calls calls() const { return calls_; }
  int depth() const { return depth_; }
  enum class Kind : std::uint8_t { Forward, Backward, Unshard };
  void open(Kind kind);
  void close(Outcome outcome);

  /// Whether it has so far needed no other rank, so that those may not be making it.
  bool is_alone() const { return is_alone_; }

  /// Skips the units that are running or summoned.
  void prepare(std::span<const std::size_t> units, Purpose purpose);
  void prepare(const ScheduledUnit& unit, Purpose purpose);
  /// For a resting unit. Ends its retention, and puts its shards back in the modules, with no word to other ranks.
  /// Gathered weights stay only if a backward may want them.
  void put_shards_back(ScheduledUnit& unit);
  /// A collective, for those that are guarded: waits until no rank reads their blocks, which may then be written.
  void unguard(std::span<ScheduledUnit* const> units);
  /// The other ranks need not be in this pass, so close() will not wait for them.
  void forget_other_ranks() { groups_.clear(); }

  /// Bracket a change of the shards inside the pass, such as an optimizer's step.
  void before_writes();
  void after_writes();
  /// For a pass that goes on after a backward inside it, and may use the gradients.
  void deliver_now();

  /// Later gathers wait for `written`.
  void await_shards(const Marker& written) const;
  void set_post_optimizer_event(Marker event) { post_optimizer_ = std::move(event); }
  /// It may step an optimizer, so it is completed after the pass.
  void deliver_later(Delivery delivery) { deliveries_.push_back(std::move(delivery)); }

 private:
  const char* kind_name() const;
  std::string label(const char* moment) const;
  void make_room_for_activations(std::span<ScheduledUnit* const> units);
  void renew(std::span<ScheduledUnit* const> units, Purpose purpose);
  void end_transfers() const;
  void check_for_writes(bool communicate);
  void drop_weights(ScheduledUnit& unit) const;
  bool retains(const ScheduledUnit& unit) const;
  void put_back(ScheduledUnit& unit, bool failed) const;

  UnitTree& units_;
  Context& context_;
  Residency& residency_;
  Calls calls_;

  int depth_ = 0;
  /// Counts those that had barriers.
  std::int64_t number_ = 1;
  Kind kind_ = Kind::Forward;
  bool is_alone_ = true;
  bool has_trimmed_heap_ = false;
  /// The groups that share the weights of a running unit.
  std::vector<Group> groups_;
  Marker post_optimizer_;
  std::vector<Delivery> deliveries_;
};

}  // namespace shoal::fsdp
