#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

#include "fsdp/optim/stepped_shard.hpp"
#include "shoal/fsdp/matrix_optimizers.hpp"

// All but check_options are collectives, over the shards of one parameter group.
namespace shoal::fsdp {

/// Throws std::invalid_argument for values that mean nothing.
void check_options(const AdafactorOptions& options);

/// Counts the step in each state, and makes its factors if it has none. A `variance` is the caller's to make.
void step_adafactor(std::span<const SteppedShard> shards, std::span<AdafactorParamState> states,
                    const AdafactorOptions& options);

/// The parts that other variants of Adafactor need too. For each shard the first returns the sum of the parameter's
/// squares and, for a matrix, the sums of its gradient's along rows and along columns. They are whole, and at least
/// float32. The second adds up each shard's `terms`, in place, over the ranks that hold different elements of it.
std::vector<std::vector<at::Tensor>> sums_of_squares(std::span<const SteppedShard> shards);
void sum_over_shards(std::span<const SteppedShard> shards, std::span<const std::vector<at::Tensor>> terms);

}  // namespace shoal::fsdp
