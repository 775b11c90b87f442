#pragma once

#include <functional>

#include "comm/net/acceptor.hpp"
#include "comm/net/roster.hpp"
#include "comm/settings.hpp"
#include "shoal/comm/store.hpp"

namespace shoal::comm {

struct Joined {
  Roster roster;
  Acceptor acceptor;
};

/// Called on every turn of a wait, with the rank that is awaited. It may throw the Error that ends the wait.
using WaitCheck = std::function<void(int awaited)>;

/// Rank 0 puts an invitation in the store. Every other rank reads it, proves itself to rank 0 (see Admission) and sends
/// its card, and all get the table of cards back, with the group's credentials. An invitation left by an earlier group
/// leads nowhere, so its readers go back for the next one. Throws an Error that names the ranks that did not come.
Joined meet(Store& store, const Settings& settings, Milliseconds timeout, const WaitCheck& check);

}  // namespace shoal::comm
