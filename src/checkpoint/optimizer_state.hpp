#pragma once

#include <cstddef>
#include <vector>

#include "checkpoint/contents.hpp"
#include "checkpoint/state.hpp"

/// Optimizer state is stored by the names of the original parameters, however they were sharded or flattened.
namespace shoal::checkpoint {

/// For each local tensor, and for each of its slices, the stored tensor of the model that it is loaded from.
using Matches = std::vector<std::vector<const StoredTensor*>>;

void add_optimizers(Outgoing& outgoing, const JobState& state);

/// Reads the saved settings and state for the optimizers of `state` into new tensors.
std::vector<OptimizerState> read_optimizers(Incoming& incoming, const JobState& state, const Matches& matches);

}  // namespace shoal::checkpoint
