#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "comm/net/data_link.hpp"
#include "comm/net/mailroom.hpp"
#include "comm/net/roster.hpp"
#include "comm/net/transfer.hpp"

namespace shoal::comm {

/// Carries messages between the ranks of a group and of all its subgroups, connecting to a peer on first need.
/// It has no thread: whoever waits for a transfer drives it, and with it all others on the same connection.
class Messenger {
 public:
  using Transfers = std::span<Transfer* const>;

  Messenger(const Roster& roster, const Kernels& kernels) : roster_(roster), mailroom_(kernels) {}
  ~Messenger();

  /// Takes a connection that a peer made.
  void adopt(int peer, Descriptor socket);

  /// A posted transfer must stay in place until it is no longer pending or has been cancelled.
  void post(Transfer& transfer);
  void cancel(Transfer& transfer);
  void forget(std::uint64_t context);

  /// Does what can be done without blocking. Returns the bytes that these transfers have moved so far. Other
  /// groups' traffic is left out, or it would hide that they have stalled.
  std::uint64_t drive(Transfers transfers);
  /// Sleeps until driving may help, the sleeper's bell rings, or `limit` has passed.
  void sleep(Transfers transfers, Sleeper& sleeper, Milliseconds limit);

  /// The peer of a transfer that cannot end because its connection has.
  std::optional<int> broken_peer(const Transfer& transfer);

  int connections();

 private:
  template <class Visit>
  void for_each_peer(Transfers transfers, Visit visit);
  void dial(int peer, DataLink& link);
  void send_to_self(Transfer& send);

  const Roster& roster_;
  std::mutex mutex_;
  Mailroom mailroom_;
  std::unordered_map<int, DataLink> links_;
  std::vector<Sleeper*> sleepers_;
};

}  // namespace shoal::comm
