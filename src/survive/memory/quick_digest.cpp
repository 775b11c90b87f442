#include "survive/memory/quick_digest.hpp"

#include <array>
#include <cstring>

namespace shoal::survival {
namespace {

constexpr std::size_t kWords = kDigestBlockBytes / sizeof(std::int16_t);

constexpr std::uint64_t key(std::uint64_t number) {
  std::uint64_t mixed = (number + 1) * 0x9e3779b97f4a7c15U;
  mixed = (mixed ^ mixed >> 29) * 0xbf58476d1ce4e5b9U;
  return (mixed ^ mixed >> 32) | 1;
}

/// Odd, positive and all different.
constexpr auto kKeys = [] {
  constexpr std::size_t kRoom = (1 << 15) / kWords;
  std::array<std::int16_t, kWords> keys{};
  for (std::size_t place = 0; place < kWords; ++place)
    keys[place] = static_cast<std::int16_t>(place * 149 % kWords * kRoom + key(place) % kRoom);
  return keys;
}();

[[gnu::always_inline]] inline std::uint64_t sum_block(const std::byte* block) {
  std::uint32_t sum = 0;
  for (std::size_t place = 0; place < kWords; ++place) {
    std::int16_t word = 0;
    std::memcpy(&word, block + sizeof word * place, sizeof word);
    sum += static_cast<std::uint32_t>(word * kKeys[place]);
  }
  return sum;
}

#ifdef __x86_64__
[[gnu::target_clones("avx2", "default")]]
#endif
std::uint64_t
sum_blocks(std::span<const std::byte> bytes, std::int64_t offset) {
  std::uint64_t sum = 0;
  std::uint64_t block = kWords + offset / kDigestBlockBytes;
  for (; bytes.size() >= kDigestBlockBytes; bytes = bytes.subspan(kDigestBlockBytes))
    sum += sum_block(bytes.data()) * key(block++);
  if (bytes.empty()) return sum;
  std::array<std::byte, kDigestBlockBytes> last{};
  std::memcpy(last.data(), bytes.data(), bytes.size());
  return sum + sum_block(last.data()) * key(block);
}

}  // namespace

std::uint64_t digest_part(std::span<const std::byte> bytes, std::int64_t offset) { return sum_blocks(bytes, offset); }

}  // namespace shoal::survival
