#pragma once

#include <torch/nn/module.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace shoal {

/// Says whether a submodule becomes a unit. It is asked from the leaves up, with the submodule's full name and the
/// number of elements in those of its parameters that no unit has taken yet. The rest go to the root unit.
/// A part of a parameter counts as the whole.
using UnitPolicy = std::function<bool(const std::string& name, torch::nn::Module& module, std::int64_t numel)>;

/// Modules of any of these types, each named by its holder (`Linear`) or its class (`LinearImpl`).
template <typename... Modules>
UnitPolicy of_type() {
  return [](const std::string& /*name*/, torch::nn::Module& module, std::int64_t /*numel*/) {
    return ((module.as<Modules>() != nullptr) || ...);
  };
}

/// Modules with at least `least` elements in parameters that no unit has taken yet.
inline UnitPolicy of_size(std::int64_t least) {
  return [least](const std::string& /*name*/, torch::nn::Module& /*module*/, std::int64_t numel) {
    return numel >= least;
  };
}

}  // namespace shoal
