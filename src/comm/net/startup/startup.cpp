#include "comm/net/startup/startup.hpp"

#include <algorithm>

#include "comm/net/startup/participant.hpp"

namespace shoal::comm {

Joined meet(Store& store, const Settings& settings, Milliseconds timeout, const WaitCheck& check) {
  if (settings.size == 1) return {{.cards = {{.machine = machine_name()}}}, Acceptor({}, 0, 1)};
  // With each peer a rank may come to have two connections for data, two for replies and one for control,
  // and in each direction its further flows, each with a bell if it has a helper.
  const std::size_t flows =
      std::max<std::size_t>(settings.interfaces.size(), 1) * settings.flows.value_or(kDefaultFlows);
  make_room_for_descriptors((5 + 4 * (flows - 1)) * settings.size);
  return (settings.rank == 0 ? meet_as_root : meet_as_joiner)(store, settings, timeout, check);
}

}  // namespace shoal::comm
