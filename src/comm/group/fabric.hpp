#pragma once

#include <memory>

#include "comm/faults/monitor.hpp"
#include "comm/faults/monitor_set.hpp"
#include "comm/net/control/control_channel.hpp"
#include "comm/net/messaging/attachments.hpp"
#include "comm/net/messaging/messenger.hpp"
#include "comm/net/startup/startup.hpp"
#include "comm/settings.hpp"
#include "comm/shm/arena.hpp"

namespace shoal::comm {

/// The connections and memory that a group made from a store shares with all groups split from it.
struct Fabric {
  /// Returns once the control channel is open. If the process exits normally first, the other ranks hear that it left.
  static std::shared_ptr<Fabric> create(Store& store, Settings settings, Milliseconds timeout,
                                        std::shared_ptr<MonitorSet> all_monitors, const WaitCheck& check);

  Fabric(Settings chosen, Joined joined, std::shared_ptr<MonitorSet> monitors);
  ~Fabric();
  Fabric(const Fabric&) = delete;
  Fabric& operator=(const Fabric&) = delete;

  /// Hands a peer's connection to the part that it is for.
  void dispatch(Arrival arrival);
  /// For trouble on the way to a peer, which no group can go on after.
  void report(int peer, const Fault& fault);

  const OwnerProcess owner_process;
  const Settings settings;
  const Roster roster;
  /// Of the whole job, so a subgroup with a fabric of its own takes its parent's.
  std::size_t ranks_on_machine;
  const std::shared_ptr<Arena> arena;
  Messenger messenger;
  Attachments attachments;
  ControlChannel channel;
  Monitor monitor;
  const std::shared_ptr<MonitorSet> all_monitors;
};

}  // namespace shoal::comm
