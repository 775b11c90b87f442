#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <span>

namespace shoal::comm {

static_assert(std::endian::native == std::endian::little, "the wire formats are little-endian");

/// Random, chosen by rank 0 and passed through the store. It never crosses Shoal's own connections.
using Secret = std::array<std::uint64_t, 2>;

enum class Purpose : std::uint64_t {
  Join,        ///< Start-up, to rank 0.
  Control,     ///< Heartbeats and verdicts.
  Data,        ///< Messages.
  Stream,      ///< More of them, in one direction. Its number is in `key`.
  Replies,     ///< What a receiver says about them.
  Attachment,  ///< Carries one memory file, known by `context` and `key`, and ends.
};

/// The first bytes of every connection.
struct Hello {
  /// "shoal" and the protocol's version, which changes with any format in this folder or in shared memory.
  static constexpr std::uint64_t kMagic = 0x0003'006c'616f'6873;

  std::uint64_t magic = kMagic;
  std::int32_t from = 0;
  std::int32_t to = 0;
  Purpose purpose = Purpose::Join;
  std::uint64_t context = 0;
  std::uint64_t key = 0;
  std::uint64_t nonce = 0;  ///< Random. A rank admits each only once.
  std::uint64_t proof = 0;

  Hello signed_with(const Secret& secret) const;
  /// Whether a holder of the secret made this for `rank` of a group of `size`.
  bool is_valid(const Secret& secret, int rank, int size) const;
};

/// SipHash-2-4 of whole words.
std::uint64_t keyed_hash(const Secret& secret, std::span<const std::uint64_t> words);

}  // namespace shoal::comm
