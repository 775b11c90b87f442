#pragma once

#include <cstdint>
#include <iosfwd>

namespace shoal {

/// What the engine has done on this rank since the model was sharded.
struct Counters {
  std::int64_t all_gathers = 0;
  /// The all-gathers that were started ahead of need.
  std::int64_t prefetches = 0;
  /// How often a unit's gradients were reduced.
  std::int64_t reductions = 0;
  /// Communication and gradient buffers. On the CPU, the count stops growing after the first steps: a buffer
  /// that is lent to malloc for the time of each forward counts once.
  std::int64_t buffers_allocated = 0;
  std::int64_t bytes_allocated = 0;
  /// The most units that had a buffer of gathered weights at once, prefetched ones included.
  std::int64_t max_units_present = 0;
  /// The most prefetches that were in flight at once.
  std::int64_t max_gathers_in_flight = 0;
};

/// Where this rank's thread spent its time inside forward and backward passes, in seconds.
struct TimeSummary {
  std::int64_t passes = 0;
  double compute = 0;
  /// Blocked in collectives for as long as even the last rank to arrive was.
  double communication = 0;
  /// Blocked for longer than that: waiting for the slowest rank.
  double waiting = 0;
};

std::ostream& operator<<(std::ostream& stream, const TimeSummary& summary);

}  // namespace shoal
