#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

#include "fsdp/runtime/collectives.hpp"

// For units that change their weights in forward. Each rank changes its own gathered copy, so the copies are merged.
namespace shoal::fsdp {

struct UnitState;

/// Copies of the present weights.
std::vector<at::Tensor> snapshot_weights(const UnitState& unit);

/// A collective. Each element that some ranks changed since `before` gets the mean of their values, in the present
/// weights and in the shards.
void merge_written_weights(UnitState& unit, std::span<const at::Tensor> before, Collectives& collectives);

}  // namespace shoal::fsdp
