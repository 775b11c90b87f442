#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <vector>

namespace shoal::fsdp {

/// How much an adapter can tell about which unit is running.
enum class Calls : std::uint8_t {
  EachUnit,  ///< It brackets every call of every unit, and the modules hold whole parameters only in passes.
  RootOnly,  ///< It brackets only the outermost call. The other units are found as their weights are touched.
};

/// Steps the optimizer on one unit's shards, which have their gradients, and drops those. It runs inside backward.
using Stepper = std::function<void(const std::vector<at::Tensor>& shards)>;

}  // namespace shoal::fsdp
