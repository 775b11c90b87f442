#pragma once

#include "shoal/backend/group.hpp"

namespace shoal::sim {

/// A group for the simulated device that keeps c10d's contract and not a thing more. A call runs on the backend's own
/// stream after the caller's, and wait() orders the caller's stream after it. It holds no tensor, records no stream
/// and never makes the host wait. Like NCCL it takes only contiguous device tensors, and runs a blocking call on the
/// caller's stream with no Work to show for it. `carrier` moves the data.
Group bare_group(const Group& carrier);

}  // namespace shoal::sim
