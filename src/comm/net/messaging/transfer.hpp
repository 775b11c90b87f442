#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "comm/kernels/extents.hpp"
#include "comm/os/sleep.hpp"

namespace shoal::comm {

/// The tag of all messages that belong to collectives. They pair up by their order alone.
inline constexpr std::int64_t kCollectiveTag = -1;

struct Envelope {
  std::uint64_t context = 0;
  std::int64_t tag = kCollectiveTag;
  std::uint64_t check = 0;  ///< Both ends must give the same value: a call's signature, or a message's type.
  std::uint64_t bytes = 0;  ///< Both ends must give the same value.
};

struct Transfer;

/// The transfers that one thread waits for. It is kept by peer, so that the cost of waiting does not depend on how
/// many transfers are idle. The messenger's mutex guards everything but the bell.
struct CompletionQueue {
  struct Traffic {
    std::size_t pending = 0;
    std::uint64_t last_event = 0;
  };

  Bell bell;
  bool asleep = false;
  std::span<const int> candidates;  ///< Who may send to a receive from any peer.
  std::map<int, Traffic> peers;     ///< By the peer that a transfer was posted with.
  std::uint64_t events = 0;         ///< Counts the moments at which a transfer moved, or a peer had none before.
  std::vector<int> ready;           ///< If not empty, the only peers that the next drive need serve.
  std::vector<Transfer*> ended;
};

/// One message being sent or received. From when it is posted until it ends or is cancelled, the messenger's mutex
/// guards everything but `state`.
struct Transfer {
  enum class State : std::uint8_t { Pending, Done, Mismatched };
  static constexpr int kAnyPeer = -1;

  bool is_send = false;
  int peer = kAnyPeer;  ///< Set to the sender when a message is matched.
  Envelope envelope;
  bool takes_any_that_fits = false;  ///< For a receive: the message's check may differ, and its bytes be fewer.
  Cursor cursor;

  std::atomic<State> state{State::Pending};
  Envelope theirs;  ///< What arrived. If Mismatched, none of its payload was stored.
  std::uint64_t moved = 0;
  std::uint64_t serial = 0;      ///< Its place in line.
  std::uint64_t rendezvous = 0;  ///< Its number, if it takes that protocol.
  CompletionQueue* queue = nullptr;
  CompletionQueue::Traffic* traffic = nullptr;

  bool pending() const { return state.load(std::memory_order_acquire) == State::Pending; }

  void join(CompletionQueue& joined) {
    queue = &joined;
    traffic = &joined.peers[peer];
    if (traffic->pending++ == 0) traffic->last_event = ++queue->events;
  }

  void advance(std::uint64_t bytes) {
    moved += bytes;
    if (bytes > 0) traffic->last_event = ++queue->events;
  }

  /// For when another thread has changed what the transfer waits for.
  void wake() const {
    if (queue->asleep) queue->bell.ring();
  }

  /// The owner may destroy the transfer as soon as this has set its state.
  void end(State outcome) {
    --traffic->pending;
    queue->ended.push_back(this);
    wake();
    state.store(outcome, std::memory_order_release);
  }
};

}  // namespace shoal::comm
