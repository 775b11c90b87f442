#include "checkpoint/format/checksum.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <cinttypes>
#include <cstdio>

#include "checkpoint/format/fail.hpp"
#include "comm/os/process.hpp"

namespace shoal::checkpoint {
std::uint64_t checksum(std::string_view bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

struct RunningChecksum::State {
  XXH3_state_t hash;
};

RunningChecksum::RunningChecksum() : state_(std::make_unique<State>()) { XXH3_64bits_reset(&state_->hash); }

RunningChecksum::~RunningChecksum() = default;

void RunningChecksum::add(std::string_view bytes) { XXH3_64bits_update(&state_->hash, bytes.data(), bytes.size()); }

std::uint64_t RunningChecksum::take() {
  const auto value = XXH3_64bits_digest(&state_->hash);
  XXH3_64bits_reset(&state_->hash);
  return value;
}

Digest digest(std::string_view bytes, std::int64_t position) {
  return Digest().add(std::as_bytes(std::span(bytes)), position);
}

std::string to_hex(std::uint64_t value) {
  std::string digits(kChecksumDigits, '0');
  std::snprintf(digits.data(), kChecksumDigits + 1, "%016" PRIx64, value);
  return digits;
}

std::uint64_t from_hex(std::string_view digits) {
  if (digits.size() != kChecksumDigits || digits.find_first_not_of(kHexDigits) != digits.npos) {
    fail(Kind::Damaged, "a checksum is not 16 hexadecimal digits");
  }
  return std::stoull(std::string(digits), nullptr, 16);
}

std::uint64_t random_number() {
  std::uint64_t number = 0;
  comm::fill_random(&number, sizeof number);
  return number;
}

std::string to_hex(const Digest& value) { return to_hex(value.words()[1]) + to_hex(value.words()[0]); }

Digest digest_from_hex(std::string_view digits) {
  const auto high = from_hex(digits.substr(0, kChecksumDigits));
  return Digest({from_hex(digits.substr(kChecksumDigits)), high});
}

}  // namespace shoal::checkpoint
