#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace shoal::survival {

/// A digest may be taken in parts that begin at multiples of this, and is their sum.
inline constexpr std::int64_t kDigestBlockBytes = 1024;

/// Of all the bytes, which begin `offset` into their tensor. It is the sum of comm::Digest over words of 16 bits, which
/// vectors multiply several times as fast, as every step needs. It is never stored. A change within one word always
/// shows, and so does a swap of two in a block. One that alters a block at random is missed about once in 2^30 times.
std::uint64_t digest_part(std::span<const std::byte> bytes, std::int64_t offset);

}  // namespace shoal::survival
