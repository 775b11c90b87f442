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
  bool is_ignored = false;
  /// See Placing::copied_along.
  std::vector<MeshAxis> copied_along;
};

/// In the order of the module's parameters, and then the ignored ones.
std::vector<ModelShard> list_shards(const ModuleTree& tree, std::span<const ModuleUnit> units, const Mesh& mesh);

}  // namespace shoal::fsdp
