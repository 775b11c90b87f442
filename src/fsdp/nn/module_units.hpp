#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "fsdp/model/unit.hpp"
#include "fsdp/nn/module_tree.hpp"
#include "fsdp/nn/placing.hpp"
#include "shoal/fsdp/mesh.hpp"
#include "shoal/fsdp/sharded_model.hpp"

namespace shoal::fsdp {

/// The unit of one division of a module tree.
struct ModuleUnit {
  std::shared_ptr<Unit> unit;
  /// Where each of the division's parameters lies.
  std::vector<Placing> placings;
};

/// A collective. Makes the unit of each division of `tree`, in order, initializing deferred tensors on the way, and
/// gives all ranks the same buffers. Bad options are refused before the module is changed.
std::vector<ModuleUnit> make_units(const ModuleTree& tree, const Mesh& mesh, const ShardOptions& options);

}  // namespace shoal::fsdp
