#include "comm/net/startup/startup.hpp"

#include <algorithm>

#include "comm/net/startup/attendee.hpp"

namespace shoal::comm {

Membership meet(Store& store, const Settings& settings, Milliseconds timeout, const WaitCheck& check) {
  if (settings.size == 1) return {{.cards = {{.machine = machine_name()}}}, Doorman({}, 0, 1)};
  // With each peer a rank may come to have two connections for data, two for replies and one for control,
  // and in each direction its further streams, each with a bell if it has a helper.
  const std::size_t streams =
      std::max<std::size_t>(settings.interfaces.size(), 1) * settings.streams.value_or(kDefaultStreams);
  make_room_for_descriptors((5 + 4 * (streams - 1)) * settings.size);
  return (settings.rank == 0 ? meet_as_root : meet_as_guest)(store, settings, timeout, check);
}

}  // namespace shoal::comm
