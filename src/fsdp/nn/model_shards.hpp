#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "fsdp/nn/module_tree.hpp"
#include "fsdp/nn/module_units.hpp"
#include "shoal/fsdp/mesh.hpp"
#include "shoal/fsdp/shard.hpp"

namespace shoal::fsdp {

/// A shard as the user sees it: a part of a whole parameter, over all axes of the mesh.
struct ModelShard {
  std::string name;
  Shard shard;
  TensorSpec spec;
  /// Its unit's. Null for an ignored parameter.
  const UnitControls* controls = nullptr;
  /// The axes along which its module has cut it, and those of Placing::copied_along.
  std::vector<MeshAxis> cut_along;
  std::vector<MeshAxis> copied_along;
  /// Whether its unit sums gradients over replicas.
  bool has_replicas = false;
};

/// In the order of the module's parameters, and then the ignored ones.
std::vector<ModelShard> list_shards(const ModuleTree& tree, std::span<const ModuleUnit> units, const Mesh& mesh);

}  // namespace shoal::fsdp
