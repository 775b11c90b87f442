#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

namespace shoal::fsdp {

/// A module, in a list that starts with the root and has each module's descendants right after it.
struct ModuleDescription {
  std::size_t parent = 0;
  /// Those that it holds itself, by their places in a list of the model's.
  std::vector<std::size_t> parameters;
};

/// Is asked about a module, with the number of elements in and under it that no unit has taken yet.
using ModuleQuestion = std::function<bool(std::size_t module, std::int64_t numel)>;

/// Walks the modules that it `enters`, and asks of each but the root, after its children, whether it `takes` what is
/// left as a unit. `sizes` has the number of elements of each parameter.
void choose_units(const std::vector<ModuleDescription>& modules, std::vector<std::int64_t> sizes,
                  const ModuleQuestion& enters, const ModuleQuestion& takes);

}  // namespace shoal::fsdp
