#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "comm/transport/tls/key.hpp"

namespace shoal::comm {

static_assert(std::endian::native == std::endian::little, "the wire formats are little-endian");

using Secret = std::array<std::uint64_t, 2>;

/// What a group's ranks have and nobody else does. Rank 0 draws it at random.
struct Credentials {
  Secret secret{};         ///< Signs the opening of every connection.
  std::optional<Key> key;  ///< For TLS between hosts. Nothing if there is one host, or if traffic is in the clear.
};

enum class Purpose : std::uint64_t {
  Join,        ///< Start-up, to rank 0.
  Control,     ///< Heartbeats and verdicts.
  Data,        ///< Messages.
  Flow,        ///< More of them, in one direction. Its number is in `key`.
  Replies,     ///< What a receiver says about them.
  Store,       ///< Requests to a store that a rank serves.
  Attachment,  ///< Carries one memory file, known by `context` and `key`, and ends.
};

/// The first bytes of every connection.
struct Hello {
  /// "shoal" and the protocol's version, which changes with any format in this folder or in shared memory.
  static constexpr std::uint64_t kMagic = 0x0005'006c'616f'6873;

  std::uint64_t magic = kMagic;
  std::int32_t from = 0;
  std::int32_t to = 0;
  Purpose purpose = Purpose::Join;
  std::uint64_t context = 0;
  std::uint64_t key = 0;
  std::uint64_t nonce = 0;  ///< Random. A rank admits each only once.
  std::uint64_t proof = 0;

  Hello signed_with(const Secret& secret) const;
  /// The bytes to send, with a fresh nonce and the proof.
  std::string opening(const Secret& secret) const;
  /// Whether a holder of the secret made this for `rank` of a group of `size`.
  bool is_valid(const Secret& secret, int rank, int size) const;
};

/// SipHash-2-4 of whole words.
std::uint64_t keyed_hash(const Secret& secret, std::span<const std::uint64_t> words);

}  // namespace shoal::comm
