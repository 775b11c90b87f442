#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>

#include "fsdp/unit/unit_state.hpp"

namespace shoal::fsdp {

/// Makes a plain tensor, placed as its parameter is, of what autograd has left on a whole parameter, which may be
/// nothing. That may be a collective over OuterSpec::axes: under sequence parallelism, say, each rank has one term of a
/// norm's gradient.
at::Tensor settle_gradient(const UnitState& unit, std::size_t parameter, const at::Tensor& gradient);

}  // namespace shoal::fsdp
