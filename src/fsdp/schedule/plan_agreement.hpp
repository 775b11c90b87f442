#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "fsdp/runtime/collectives.hpp"
#include "fsdp/schedule/unit_tree.hpp"

namespace shoal::fsdp {

/// A collective on the mesh of each of `planned`. Returns those of them on whose mesh the ranks' `plan`s differ.
std::vector<std::size_t> find_disagreement(std::span<const std::uint64_t> plan, std::span<const std::size_t> planned,
                                           const UnitTree& units, Collectives& collectives);

}  // namespace shoal::fsdp
