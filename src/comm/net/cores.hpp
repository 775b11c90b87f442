#pragma once

#include <span>

#include "comm/net/roster.hpp"
#include "comm/settings.hpp"

namespace shoal::comm {

/// Those that the calling thread may run on.
CoresCard own_cores(const Settings& settings);

/// How many cores a rank has beyond the one that makes its calls. Ranks of a machine that may run on the same cores
/// share them equally, and so they do a control group's quota.
int spare_cores(std::span<const Card> cards, int rank);

/// The most threads that help a rank with its flows.
int helpers_of(const Roster& roster, int rank);

}  // namespace shoal::comm
