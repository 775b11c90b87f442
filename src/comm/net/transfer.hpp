#pragma once

#include <atomic>
#include <cstdint>
#include <span>

#include "comm/kernels/stream.hpp"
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

/// A message travels as one or more frames, back to back. Their bounded size lets a sender give up a message
/// without breaking a connection that other groups share.
struct FrameHeader {
  static constexpr std::uint64_t kMaxBytes = std::uint64_t{1} << 20;

  Envelope envelope;
  std::uint64_t offset = 0;  ///< 0 begins a message, and abandons one that was not complete.
  std::uint64_t bytes = 0;
};

/// A thread that waits for transfers. Whichever thread completes one of them wakes it.
struct Sleeper {
  Bell bell;
  bool asleep = false;
};

/// One message being sent or received. From when it is posted until it ends or is cancelled, the messenger's mutex
/// guards everything but `state`.
struct Transfer {
  enum class State : std::uint8_t { Pending, Done, Mismatched };
  static constexpr int kAnyPeer = -1;

  bool is_send = false;
  int peer = kAnyPeer;              ///< Set to the sender when a message is matched.
  std::span<const int> candidates;  ///< Who may send, for kAnyPeer.
  Envelope envelope;
  Cursor cursor;
  Sleeper* sleeper = nullptr;

  std::atomic<State> state{State::Pending};
  Envelope theirs;  ///< What arrived, if Mismatched. None of its payload was stored.
  std::uint64_t moved = 0;
  std::uint64_t serial = 0;

  bool pending() const { return state.load(std::memory_order_acquire) == State::Pending; }

  /// The owner may destroy the transfer as soon as this has set its state.
  void end(State outcome) {
    if (sleeper->asleep) sleeper->bell.ring();
    state.store(outcome, std::memory_order_release);
  }
};

}  // namespace shoal::comm
