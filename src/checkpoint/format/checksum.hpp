#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "comm/digest.hpp"

namespace shoal::checkpoint {

inline constexpr std::size_t kChecksumDigits = 16;
inline constexpr std::string_view kHexDigits = "0123456789abcdef";

/// XXH3 with 64 bits and no seed.
std::uint64_t checksum(std::string_view bytes);

/// The same over bytes that come in portions.
class RunningChecksum {
 public:
  RunningChecksum();
  ~RunningChecksum();

  void add(std::string_view bytes);
  /// Returns the checksum of what was added, and starts again.
  std::uint64_t take();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Checksums guard the blocks of files. Digests tell whether tensors are the same.
using comm::Digest;
/// Of bytes that begin `position` bytes into their tensor.
Digest digest(std::string_view bytes, std::int64_t position = 0);

/// Sixteen lower-case digits.
std::string to_hex(std::uint64_t value);
std::uint64_t from_hex(std::string_view digits);
/// It does not advance the generators that training uses.
std::uint64_t random_number();
/// Thirty-two digits.
std::string to_hex(const Digest& value);
Digest digest_from_hex(std::string_view digits);

}  // namespace shoal::checkpoint
