#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "fsdp/optim/stepped_shard.hpp"
#include "shoal/fsdp/matrix_optimizers.hpp"

namespace shoal::fsdp {

/// Throws std::invalid_argument for values that mean nothing.
void check_options(const MuonOptions& options);

/// A collective. Steps the matrices of one parameter group, each with its momentum, which is cut like it.
void step_muon(std::span<const SteppedShard> shards, std::span<const at::Tensor> momenta, const MuonOptions& options);

}  // namespace shoal::fsdp
