#pragma once

#include <cstdint>

namespace shoal::fsdp {

/// How much an adapter can tell about which unit is running.
enum class Calls : std::uint8_t {
  EachUnit,  ///< It brackets every call of every unit, and the modules hold whole parameters only in passes.
  RootOnly,  ///< It brackets only the outermost call. The other units are found as their weights are touched.
};

}  // namespace shoal::fsdp
