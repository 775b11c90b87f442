#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

namespace shoal::fsdp {

/// Links idle for a few hops between two calls, so small transfers are joined. `bytes` has a pass's transfers in order.
/// Returns how many of them each call takes.
///
/// Compute cannot run beside the first call or the last, so a call is no longer than all before it, or all after it.
inline std::vector<std::size_t> join_transfers(std::span<const std::int64_t> bytes) {
  constexpr std::int64_t kMostJoinedBytes = std::int64_t{4} << 20;
  std::vector<std::size_t> counts;
  std::int64_t before = 0;
  std::int64_t joined = 0;
  std::int64_t after = std::reduce(bytes.begin(), bytes.end());
  for (const std::int64_t next : bytes) {
    after -= next;
    if (counts.empty() || joined + next > std::min({kMostJoinedBytes, before, after})) {
      counts.push_back(0);
      before += joined;
      joined = 0;
    }
    ++counts.back();
    joined += next;
  }
  return counts;
}

}  // namespace shoal::fsdp
