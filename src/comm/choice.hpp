#pragma once

#include <cstddef>

/// Which algorithm serves a call: pure functions of what all ranks know alike. No choice changes a result's bits.
namespace shoal::comm {

/// Inside a host, whether reading buffers in place saves more than the two steps that it adds.
bool worth_reading_in_place(std::size_t bytes_per_peer, std::size_t chunk_bytes);

/// Whether process_vm_readv, which pins each page, can beat two copies through staging memory. CopyTrials finds out
/// whether it does.
bool kernel_may_copy(std::size_t bytes_per_peer, std::size_t chunk_bytes);

/// The same for a reduce-scatter, which has to keep all that it copies until it reduces, preferably in a cache.
bool kernel_may_copy_to_reduce(std::size_t bytes_per_peer, int local_ranks, std::size_t chunk_bytes);

/// Whether a call touches so many bytes on each rank that writing its output through the cache only evicts what is
/// useful.
bool bypasses_cache(std::size_t bytes, int local_ranks, std::size_t chunk_bytes);

/// Whether every rank of a host should reduce the whole buffer itself, in one step.
bool all_reduce_in_one_step(std::size_t bytes, int local_ranks, std::size_t chunk_bytes);

/// Otherwise, whether they should try to read each other's buffers in place.
bool all_reduce_in_place(std::size_t bytes, int local_ranks, std::size_t chunk_bytes);

/// Between hosts, whether the data should ride on the exchange of signatures that opens every call. `phases` is 2 for
/// an all-reduce, and 1 for a call that would otherwise be a reduce-scatter or an all-gather alone.
bool ride_on_agreement(std::size_t bytes, int phases, int hosts, std::size_t chunk_bytes);

/// Between hosts, whether a large call should take Fan::Wide. It is `even` if the hosts own about equal parts.
bool worth_wide_routes(std::size_t lane_bytes, int hosts, bool even, std::size_t chunk_bytes);

/// The segments in which a broadcast should pass along a chain of the hosts, or 0 if it is too small for that.
std::size_t chain_segment_bytes(std::size_t lane_bytes, int hosts, std::size_t chunk_bytes);

/// Between hosts, how many bytes of partial results one lane takes through a stage of the pipeline at a time.
std::size_t window_bytes(int hosts, bool even, std::size_t chunk_bytes);
/// Into how many an all-reduce cuts each such window.
std::size_t all_reduce_window_parts(int hosts);

}  // namespace shoal::comm
