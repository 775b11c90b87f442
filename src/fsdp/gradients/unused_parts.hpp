#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <span>
#include <vector>

#include "shoal/backend/group.hpp"

namespace shoal::fsdp {

/// What a backward has left on this rank's part of a parameter.
enum class PartUse : std::uint8_t { Frozen, Unused, Used };

/// A collective over ranks that hold different parts of the same parameters. Returns the places of those that this rank
/// has not used while another has, as an expert may get no tokens. They need zeros for a gradient, or the rank would
/// skip their decay, and their collectives in the optimizer.
std::vector<std::size_t> find_parts_used_elsewhere(const Group& group, c10::Device device,
                                                   std::span<const PartUse> uses);

}  // namespace shoal::fsdp
