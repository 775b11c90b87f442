#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <string>

#include "fsdp/runtime/unit_groups.hpp"

namespace shoal::fsdp {

/// Where a mesh lies, as far as Shoal's backend on the CPU can tell. It is the same on all the mesh's ranks, so they
/// can act on it without asking each other.
struct Hosts {
  /// Some shard group spans hosts.
  bool shards_apart = false;
  /// Some group of either kind does.
  bool apart = false;
  /// The most bytes that every host can spare for a whole copy of a model.
  std::int64_t room = 0;
};

/// A collective.
Hosts survey_hosts(const UnitGroups& mesh, c10::Device device, const std::string& label);

}  // namespace shoal::fsdp
