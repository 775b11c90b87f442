#pragma once

#include <sched.h>

#include <optional>
#include <vector>

namespace shoal::cli {

/// The hardware threads of one physical core, as the kernel numbers them.
using Core = std::vector<int>;

/// The cores that this process may run on, with those of one socket side by side.
std::vector<Core> usable_cores();

struct CoreShare {
  std::optional<cpu_set_t> cpus;  ///< Empty where ranks outnumber cores, since the scheduler then does better.
  int threads = 1;
};

/// A rank's share of the cores. Shares are equal, because ranks that step together run at the pace of the slowest.
CoreShare share_of_cores(const std::vector<Core>& cores, std::optional<int> quota, int rank, int ranks);

}  // namespace shoal::cli
