#include "comm/choice.hpp"

#include <algorithm>
#include <bit>

namespace shoal::comm {
namespace {

// Thresholds are fractions of the chunk, so that tests with a small chunk reach every path with small inputs.

/// The bytes that a connection moves in the time that one more hop costs: about 25 us at 1.25 GB/s by default.
std::size_t bytes_per_hop(std::size_t chunk_bytes) { return chunk_bytes / 8; }

int rounds_between(int hosts) { return static_cast<int>(std::bit_width(static_cast<unsigned>(hosts))) - 1; }

}  // namespace

bool worth_reading_in_place(std::size_t bytes_per_peer, std::size_t chunk_bytes) {
  return bytes_per_peer >= chunk_bytes / 16;
}

bool worth_kernel_copy(std::size_t bytes_per_peer, std::size_t chunk_bytes) {
  return bytes_per_peer >= chunk_bytes / 8;
}

bool worth_kernel_copy_to_reduce(std::size_t bytes_per_peer, int local_ranks, std::size_t chunk_bytes) {
  return worth_kernel_copy(bytes_per_peer, chunk_bytes) && bytes_per_peer * (local_ranks - 1) <= 8 * chunk_bytes;
}

bool worth_streaming(std::size_t output_bytes, int local_ranks) {
  constexpr std::size_t kSharedCacheBytes = std::size_t{32} << 20;
  return output_bytes * local_ranks >= kSharedCacheBytes;
}

bool all_reduce_in_one_step(std::size_t bytes, int local_ranks, std::size_t chunk_bytes) {
  return bytes * (local_ranks - 1) <= chunk_bytes / 16;
}

// Riding sends all the bytes in each of the agreement's rounds. The alternative adds `phases` times as many rounds
// again, and each phase sends all but one part in 2^rounds of the bytes.
bool ride_on_agreement(std::size_t bytes, int phases, int hosts, std::size_t chunk_bytes) {
  if (bytes > chunk_bytes) return false;
  const int rounds = rounds_between(hosts);
  return rounds * bytes <= phases * (rounds * bytes_per_hop(chunk_bytes) + bytes - (bytes >> rounds));
}

bool broadcast_along_tree(int hosts) { return rounds_between(hosts) <= 2; }

// Each window pays for all its rounds' latency, so it grows with their number.
std::size_t window_bytes(int hosts, std::size_t chunk_bytes) { return 4 * chunk_bytes * rounds_between(hosts); }

}  // namespace shoal::comm
