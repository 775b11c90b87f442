#pragma once

#include <cstdint>
#include <map>

#include "comm/os/process.hpp"

namespace shoal::survival {

/// Frees what the records of a failed try no longer need, before the next builds its model: it takes their updates
/// back, and empties the gradients, codes and copies that none then names. `held` are all of a keeper's files.
///
/// All ranks of the host may call it at once. None may be writing records.
void free_leftovers(const std::map<std::uint64_t, comm::Descriptor>& held, int rank);

}  // namespace shoal::survival
