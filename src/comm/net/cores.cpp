#include "comm/net/cores.hpp"

#include <sched.h>

#include <algorithm>

#include "comm/hash.hpp"
#include "comm/os/limits.hpp"

namespace shoal::comm {

CoresCard own_cores(const Settings& settings) {
  if (settings.spare_cores)
    return {.count = *settings.spare_cores + 1, .which = static_cast<std::uint64_t>(settings.rank)};
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return {};
  Hash which;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &allowed)) which.add(core);
  }
  return {CPU_COUNT(&allowed), core_quota().value_or(0), which.value()};
}

int spare_cores(std::span<const Card> cards, int rank) {
  const Card& own = cards[rank];
  int on_machine = 0;
  int on_cores = 0;
  for (const Card& card : cards) {
    if (card.machine != own.machine) continue;
    ++on_machine;
    if (card.cores.which == own.cores.which) ++on_cores;
  }
  const int share = own.cores.count / on_cores;
  return std::max(own.cores.quota > 0 ? std::min(share, own.cores.quota / on_machine) : share, 1) - 1;
}

int helpers_of(const Roster& roster, int rank) {
  // More would only wait for the one thread that copies for them all.
  constexpr int kMostHelpers = 8;
  return roster.credentials.key ? std::min(spare_cores(roster.cards, rank), kMostHelpers) : 0;
}

}  // namespace shoal::comm
