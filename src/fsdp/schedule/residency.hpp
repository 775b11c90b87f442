#pragma once

#include <cstddef>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "fsdp/runtime/context.hpp"
#include "fsdp/schedule/calls.hpp"
#include "fsdp/schedule/recorder.hpp"
#include "fsdp/schedule/unit_tree.hpp"

namespace shoal::fsdp {

/// Decides which units' weights are present beyond their holds: those that are prefetched or retained.
class Residency {
 public:
  Residency(UnitTree& units, Context& context, Recorder& recorder, Calls calls)
      : units_(units), context_(context), recorder_(recorder), calls_(calls) {}

  /// Whether the unit has weights that a pass can use as they are, with no word to other ranks.
  bool is_current(const ScheduledUnit& unit) const;
  /// Whether, as far as this unit goes, ranks may differ in how many such passes they make.
  bool may_run_alone(const ScheduledUnit& unit, Purpose purpose) const;

  /// Throws if this rank has seen a write that others may not know of.
  static void refuse_unknown_write(const ScheduledUnit& unit);
  /// Gives the unit weights of the right kind, and drops what they hold of older shards.
  void renew(ScheduledUnit& unit, Purpose purpose);

  /// A collective, and a barrier, for renewed units whose weights `group` shares. Starts the transfers between hosts.
  void share(std::span<ScheduledUnit* const> units, const Group& group, const std::string& label);
  /// Transfers between hosts follow this order of first use, and the units that it lacks come last.
  void expect_order(std::span<const std::size_t> order);

  /// Starts the gather of a running unit, unless too many are in flight.
  void prefetch(ScheduledUnit& unit);
  void prefetch(const ScheduledUnit::Links& links);
  /// The unit is held, or its pass has ended, so it no longer counts as in flight.
  void end_prefetch(const ScheduledUnit& unit) { prefetched_.erase(unit.leader().index); }

  void pin(ScheduledUnit& unit);
  void end_retention(ScheduledUnit& unit);
  /// Ends any retention, and releases gathered weights that nothing holds.
  void release(ScheduledUnit& unit);
  /// For the running units: ends their retention or carries them, and releases the other gathered weights that nothing
  /// holds.
  void release_idle(bool may_carry);
  /// For when the schedule ends, since weights refer to its context.
  void end_all() noexcept;

 private:
  UnitTree& units_;
  Context& context_;
  Recorder& recorder_;
  Calls calls_;
  /// For each unit, once a forward has shown their order.
  std::vector<std::size_t> turns_;
  /// Leaders that were prefetched and are not yet used. All ranks must reach the limit together, so this includes those
  /// that need no gather here, as where this rank's part of the experts is empty.
  std::set<std::size_t> prefetched_;
};

}  // namespace shoal::fsdp
