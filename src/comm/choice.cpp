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

bool kernel_may_copy(std::size_t bytes_per_peer, std::size_t chunk_bytes) { return bytes_per_peer >= chunk_bytes / 8; }

bool kernel_may_copy_to_reduce(std::size_t bytes_per_peer, int local_ranks, std::size_t chunk_bytes) {
  return kernel_may_copy(bytes_per_peer, chunk_bytes) && bytes_per_peer * (local_ranks - 1) <= 8 * chunk_bytes;
}

bool bypasses_cache(std::size_t bytes, int local_ranks, std::size_t chunk_bytes) {
  return bytes * local_ranks >= 128 * chunk_bytes;  // By default 32 MiB, a usual size of shared cache.
}

bool all_reduce_in_one_step(std::size_t bytes, int local_ranks, std::size_t chunk_bytes) {
  // Between two ranks, one step moves no more bytes than the pipeline does.
  return local_ranks == 2 ? bytes <= chunk_bytes : bytes * (local_ranks - 1) <= chunk_bytes / 16;
}

// A rank then overwrites lines that a peer has just read, and must first take them back. Two ranks that stage do not.
bool all_reduce_in_place(std::size_t bytes, int local_ranks, std::size_t chunk_bytes) {
  return local_ranks > 2 && worth_reading_in_place(bytes / local_ranks, chunk_bytes);
}

// Riding sends all the bytes in each of the agreement's hops. The alternative adds a hop for each round and phase, and
// each phase sends all but one host's part of the bytes.
bool ride_on_agreement(std::size_t bytes, int phases, int hosts, std::size_t chunk_bytes) {
  if (bytes > chunk_bytes) return false;
  const int rounds = rounds_between(hosts);
  const int hops = hosts == 1 << rounds ? rounds : rounds + 2;
  return hops * bytes <= phases * (rounds * bytes_per_hop(chunk_bytes) + bytes - bytes / hosts);
}

// Narrow routes already load all links evenly when both the tree and the data are even. Otherwise they cost up to half
// as much again, and wide ones win as soon as their many messages are not tiny.
bool worth_wide_routes(std::size_t lane_bytes, int hosts, bool even, std::size_t chunk_bytes) {
  if (even && std::has_single_bit(static_cast<unsigned>(hosts))) return false;
  return lane_bytes >= std::min(hosts, 64) * (chunk_bytes / 64);
}

// Filling the chain takes a segment's time for each host in the middle. That is kept to a sixteenth of the whole, with
// segments that are still worth a hop.
std::size_t chain_segment_bytes(std::size_t lane_bytes, int hosts, std::size_t chunk_bytes) {
  const std::size_t segment = hosts == 2 ? lane_bytes : lane_bytes / 16 / (hosts - 2);
  return segment >= chunk_bytes / 16 ? std::min(segment, (hosts == 2 ? 4 : 1) * chunk_bytes) : 0;
}

// The shortest messages are one host's part of a window, so it grows with their number, up to a bound on memory.
// Uneven calls load some links only in their first stage and others only in their last, so the time of a few windows is
// lost at each end.
std::size_t window_bytes(int hosts, bool even, std::size_t chunk_bytes) {
  return std::clamp(hosts / 8, even || hosts == 2 ? 4 : 2, 32) * chunk_bytes;
}

// A tick sends the messages of both phases, and with many peers so long a queue delays their acknowledgements. Above 16
// hosts, halves would make the messages too short.
std::size_t all_reduce_window_parts(int hosts) { return hosts > 4 && hosts <= 16 ? 2 : 1; }

}  // namespace shoal::comm
