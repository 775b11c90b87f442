#pragma once

#include <cstdint>

#include "comm/net/messaging/transfer.hpp"

/// How messages travel over connections, and how a sender that runs ahead is held back.
///
/// A rank may have at most an *allowance* of bytes at a peer that no receive has taken yet. A message that fits is
/// *charged* to it and sent at once, and the peer *refunds* the charge later. For any other the rank sends only an
/// *offer*, which keeps its place among the messages with that tag. The payload follows once a receive has *accepted*
/// the offer, or once refunds have made room. Collectives are not charged: their ranks have all entered the call.
namespace shoal::comm {

inline constexpr std::uint64_t kAllowance = std::uint64_t{4} << 20;

/// What it takes to keep a message of at most kAllowance bytes.
inline std::uint64_t charge_for(const Envelope& envelope) { return envelope.bytes + 256; }

/// A message travels as one or more frames, back to back. Their bounded size lets a sender give up a message
/// without breaking a connection that other groups share.
struct FrameHeader {
  static constexpr std::uint32_t kMaxBytes = std::uint32_t{1} << 20;
  enum class Kind : std::uint16_t { Free, Charged, Offer };

  Envelope envelope;
  std::uint64_t offset = 0;  ///< 0 begins a message, and abandons one that was not complete.
  std::uint32_t bytes = 0;
  Kind kind = Kind::Free;
  std::uint16_t next_stream = 0;  ///< Where the frame after this one travels.
  std::uint64_t ticket = 0;       ///< Joins an offer to its payload. Otherwise 0.
};

/// From a receiver to a sender.
struct Reply {
  std::uint64_t accepted = 0;  ///< A ticket, or 0.
  std::uint64_t refund = 0;
};

}  // namespace shoal::comm
