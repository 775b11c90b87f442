#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "fsdp/runtime/collectives.hpp"

namespace shoal::fsdp {

struct UnitState;

/// A collective. The norm of the units' gradients over all ranks and of `others`, as one vector: a double scalar on
/// the units' device, with the same bits on every rank.
at::Tensor gradient_norm(std::span<UnitState* const> units, std::span<const at::Tensor> others, double norm_type,
                         Collectives& collectives);

}  // namespace shoal::fsdp
