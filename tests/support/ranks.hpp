#pragma once

#include <chrono>
#include <functional>
#include <vector>

#include "shoal/backend/group.hpp"

namespace shoal::test {

struct RanksOptions {
  /// For each rank's Group. Its timeout is cut to half the deadline, so that a hang is reported with names.
  InitOptions init;
  /// A host number for each rank, so that one machine stands in for several. By default all share one.
  std::vector<int> hosts;
  /// Ranks still running after this long are killed, and fail the test.
  std::chrono::seconds deadline{120};
  /// Ranks that the test kills on purpose.
  std::vector<int> doomed;
};

/// Forks `size` processes and runs `body` in each. Their failed assertions, exceptions and crashes fail the calling
/// test. Nothing else comes back, so compute references in the ranks or before the call.
void run_ranks(int size, const std::function<void(const Group&)>& body, const RanksOptions& options = {});

/// As run_ranks, for tests that make their own groups: `body` gets its rank.
void run_processes(int size, const std::function<void(int)>& body, const RanksOptions& options = {});

}  // namespace shoal::test
