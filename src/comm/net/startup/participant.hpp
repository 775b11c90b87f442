#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "comm/net/startup/host_leader.hpp"
#include "comm/net/startup/startup.hpp"
#include "comm/net/startup/transports.hpp"

/// The two sides of meet(): rank 0 is the *root*, and each other rank a *joiner*.
namespace shoal::comm {

inline constexpr Milliseconds kStartupTick{20};
inline constexpr const char* kLoopbackHint =
    "It listens on loopback, which other hosts cannot reach, probably because the store's host name "
    "resolves to loopback there. Give the store's address as a number, or set SHOAL_SOCKET_IFNAME.";

std::uint64_t digest_of_members(const Settings& settings);

Joined meet_as_root(Store& store, const Settings& settings, Milliseconds timeout, const WaitCheck& check);
Joined meet_as_joiner(Store& store, const Settings& settings, Milliseconds timeout, const WaitCheck& check);

/// What both do alike.
class Participant {
 protected:
  Participant(const Settings& settings, Milliseconds timeout, const WaitCheck& check, Store& store);

  Card card(const HostLeaderSearch& search) const;
  /// With no cards yet. Its local socket must be there before any other rank has the table.
  Roster begin_roster(std::uint64_t job) const;
  Joined finish_roster(Roster roster, const Invitation& invitation, Table table, const HostLeaderSearch& search) const;

  /// Returns true once past the deadline. Throws if the user interrupts, or the caller's check does.
  bool check_deadline(int first_awaited, const std::function<std::vector<int>()>& awaited);
  Fault absence(const std::vector<int>& names, const std::string& hint) const;

  const Settings& settings_;
  Store& store_;
  Milliseconds timeout_;
  const WaitCheck& check_;
  std::string key_;
  Instant start_ = Clock::now();
  bool warned_ = false;
  Transports transports_;
  Address address_;

 private:
  void warn_of_fallback(const HostLeaderSearch& search) const;
};

}  // namespace shoal::comm
