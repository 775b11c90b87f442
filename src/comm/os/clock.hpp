#pragma once

#include <algorithm>
#include <chrono>

namespace shoal::comm {

using Clock = std::chrono::steady_clock;
using Instant = Clock::time_point;
using Milliseconds = std::chrono::milliseconds;

/// Caps a user's duration so that adding it to an instant cannot overflow.
inline Milliseconds bounded(Milliseconds duration) {
  return std::min<Milliseconds>(duration, std::chrono::hours(24 * 365 * 10));
}

}  // namespace shoal::comm
