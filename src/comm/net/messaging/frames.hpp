#pragma once

#include <cstdint>

#include "comm/net/messaging/transfer.hpp"

/// How messages travel over connections, and how a sender that runs ahead is held back.
///
/// A sender has *credits* for the bytes that may lie at a peer with no receive for them. A message that they cover is
/// sent *eagerly*, and the peer returns its credits later. Any other takes the *rendezvous protocol*: the sender writes
/// only a *request to send*, which keeps its place among the messages with that tag. The payload follows once a receive
/// has made it *clear to send*, or once credits have come back. Collectives need none: their ranks are all in the call.
namespace shoal::comm {

inline constexpr std::uint64_t kCredits = std::uint64_t{4} << 20;

/// What it takes to keep a message of at most kCredits bytes.
inline std::uint64_t credits_for(const Envelope& envelope) { return envelope.bytes + 256; }

/// A message travels as one or more frames, back to back. Their bounded size lets a sender give up a message
/// without breaking a connection that other groups share.
struct FrameHeader {
  static constexpr std::uint32_t kMaxBytes = std::uint32_t{1} << 20;
  enum class Kind : std::uint16_t {
    Direct,  ///< It takes no credits: it is a collective's, or is clear to send.
    Eager,
    RequestToSend,
  };

  Envelope envelope;
  std::uint64_t offset = 0;  ///< 0 begins a message, and abandons one that was not complete.
  std::uint32_t bytes = 0;
  Kind kind = Kind::Direct;
  std::uint16_t next_flow = 0;   ///< Where the frame after this one travels.
  std::uint64_t rendezvous = 0;  ///< Joins a request to send to its payload. Otherwise 0.
};

/// From a receiver to a sender. Replies do not share the messages' connection, where they would wait behind payloads,
/// and where one that reached a sender after its exit would reset the connection and destroy messages on their way.
struct Reply {
  std::uint64_t clear_to_send = 0;  ///< A rendezvous, or 0.
  std::uint64_t credits = 0;
};

}  // namespace shoal::comm
