#pragma once

#include <memory>
#include <vector>

#include "fsdp/interface/unit.hpp"
#include "fsdp/nn/module_tree.hpp"
#include "shoal/backend/group.hpp"
#include "shoal/fsdp/sharded_model.hpp"

namespace shoal::fsdp {

/// A collective. Makes a unit of each division of `tree`, initializing deferred tensors on the way, and gives all
/// ranks the same buffers. Bad options are refused before the module is changed.
std::vector<std::shared_ptr<Unit>> make_units(const ModuleTree& tree, const Group& world, const ShardOptions& options);

}  // namespace shoal::fsdp
