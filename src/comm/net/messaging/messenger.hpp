#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <set>
#include <unordered_map>
#include <vector>

#include "comm/net/messaging/data_link.hpp"
#include "comm/net/messaging/matcher.hpp"
#include "comm/net/messaging/transfer.hpp"
#include "comm/net/roster.hpp"

namespace shoal::comm {

/// Carries messages between the ranks of a group and of all its subgroups, connecting to a peer on first need.
/// It has no thread: whoever waits for a transfer drives it, and with it all others on the same connection.
///
/// Its callers see only transfers and completion queues. Connections, frames and credits stay behind it.
///
/// Its mutex guards the bookkeeping, and is not held while bytes move. Threads take turns at each peer's connections,
/// so groups that talk to different peers copy and encrypt at the same time.
class Messenger {
 public:
  /// `on_fault` is told, once for each peer, of forged bytes or a silent link.
  Messenger(const Roster& roster, const Settings& settings, std::function<void(int peer, const Fault&)> on_fault)
      : roster_(roster), settings_(settings), on_fault_(std::move(on_fault)), matcher_(*settings.kernels) {}
  ~Messenger();

  /// Takes a connection that a peer made.
  void adopt(const Hello& hello, std::unique_ptr<Connection> connection);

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
  /// For every so often. Sends the replies that no waiting thread is left to send, and looks for silent links.
  void tend();

  /// How things stand with one peer, or with kAnyPeer, that a queue has pending transfers for.
  struct Progress {
    int peer;
    std::uint64_t last_event;  ///< Changes when they move.
    bool broken;               ///< They cannot end, because the connection has.
  };
  void survey(const CompletionQueue& queue, std::vector<Progress>& peers);

  int connections();

 private:
  /// A thread that sleeps on some of a peer's descriptors.
  struct Watcher {
    const CompletionQueue* queue;
    std::vector<pollfd> descriptors;
  };

  struct Peer {
    Peer(const Roster& roster, const Settings& settings, int rank) : rank(rank), link(roster, settings, rank) {}

    int rank;
    DataLink link;
    std::vector<Watcher> watchers;
    bool fault_told = false;
    // Turns are taken in order, or a thread that spins would keep the others out.
    std::uint64_t turns_asked = 0;
    std::uint64_t turns_ended = 0;
    std::condition_variable turn_ended;
  };
  class Turn;

  Peer& peer_of(int rank) { return peers_.try_emplace(rank, roster_, settings_, rank).first->second; }
  template <class Visit>
  void for_each_peer(const CompletionQueue& queue, int peer, Visit visit);
  void serve(Peer& peer, const CompletionQueue& queue, Lock& lock);
  void tell_fault(Peer& peer, const Fault& fault, Lock& lock);
  void wake_misled_watchers(Peer& peer);
  void send_replies(Lock& lock);
  void send_to_self(Transfer& send);

  const Roster& roster_;
  const Settings& settings_;
  std::function<void(int, const Fault&)> on_fault_;
  std::mutex mutex_;
  Matcher matcher_;
  std::unordered_map<int, Peer> peers_;
  std::set<int> unsent_replies_;
  Instant links_checked_;
};

}  // namespace shoal::comm
