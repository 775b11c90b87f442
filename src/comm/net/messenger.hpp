#pragma once

#include <cstdint>
#include <mutex>
#include <set>
#include <unordered_map>
#include <vector>

#include "comm/net/data_link.hpp"
#include "comm/net/mailroom.hpp"
#include "comm/net/roster.hpp"
#include "comm/net/transfer.hpp"

namespace shoal::comm {

/// Carries messages between the ranks of a group and of all its subgroups, connecting to a peer on first need.
/// It has no thread: whoever waits for a transfer drives it, and with it all others on the same connection.
///
/// Its callers see only transfers and completion queues. Sockets, frames and offers stay behind it.
class Messenger {
 public:
  Messenger(const Roster& roster, const Kernels& kernels) : roster_(roster), mailroom_(kernels) {}
  ~Messenger();

  /// Takes a connection that a peer made.
  void adopt(int peer, Purpose purpose, Descriptor socket);

  /// Starts a transfer. Returns true if it has ended already. Otherwise drive() reports its end, and it must stay in
  /// place until then or until it has been cancelled. It must be cancelled if this throws.
  bool post(Transfer& transfer, CompletionQueue& queue);
  /// Returns false if the transfer has ended, which drive() then still reports.
  bool cancel(Transfer& transfer);
  void forget(std::uint64_t context);

  /// Does what can be done without blocking, and fills `ended`. Returns a number that changes when this queue's
  /// transfers move. Other groups' traffic is left out, or it would hide that they have stalled.
  std::uint64_t drive(CompletionQueue& queue, std::vector<Transfer*>& ended);
  /// Sleeps until driving may help, the queue's bell rings, or `limit` has passed.
  void sleep(CompletionQueue& queue, Milliseconds limit);

  /// How things stand with one peer, or with kAnyPeer, that a queue has pending transfers for.
  struct Progress {
    int peer;
    std::uint64_t last_event;  ///< Changes when they move.
    bool broken;               ///< They cannot end, because the connection has.
  };
  void survey(const CompletionQueue& queue, std::vector<Progress>& peers);

  int connections();

 private:
  template <class Visit>
  void for_each_link(const CompletionQueue& queue, int peer, Visit visit);
  void serve(int peer, DataLink& link);
  void send_replies();
  void send_to_self(Transfer& send);

  const Roster& roster_;
  std::mutex mutex_;
  Mailroom mailroom_;
  std::unordered_map<int, DataLink> links_;
  std::unordered_map<int, ReplyWriter> reply_writers_;
  std::set<int> unsent_replies_;
  std::vector<CompletionQueue*> sleepers_;
};

}  // namespace shoal::comm
