#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "fsdp/interface/unit.hpp"
#include "fsdp/nn/module_tree.hpp"
#include "fsdp/nn/placing.hpp"
#include "shoal/fsdp/mesh.hpp"
#include "shoal/fsdp/sharded_model.hpp"

namespace shoal::fsdp {

/// The parameters of one division of a module tree that have the same groups.
struct ModuleUnit {
  std::shared_ptr<Unit> unit;
  UnitGroups groups;
  /// Indices into ModuleTree::parameters, and where each lies.
  std::vector<std::size_t> parameters;
  std::vector<Placing> placings;
  /// It is not the first of its division.
  bool is_companion = false;
};

/// A collective. Makes the units of each division of `tree`, in order, initializing deferred tensors on the way, and
/// gives all ranks the same buffers. Bad options are refused before the module is changed.
std::vector<ModuleUnit> make_units(const ModuleTree& tree, const Mesh& mesh, const ShardOptions& options);

}  // namespace shoal::fsdp
