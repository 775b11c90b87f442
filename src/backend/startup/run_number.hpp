#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <chrono>
#include <cstdint>

#include "shoal/backend/launch.hpp"

namespace shoal::backend {

/// A number that all of the job's processes get alike, and that none of their predecessors in `store` had. A restart
/// count will not do, because each of torchrun's agents counts only the failures on its own node.
///
/// All ranks call, and it returns once all have. At the timeout it throws an error that names the others.
std::int64_t number_this_run(c10d::Store& store, const Launch& launch, std::chrono::milliseconds timeout);

}  // namespace shoal::backend
