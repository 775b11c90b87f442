#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "fsdp/nn/module_tree.hpp"
#include "fsdp/unit/parameter.hpp"
#include "shoal/fsdp/mesh.hpp"
#include "shoal/fsdp/sharded_model.hpp"

namespace shoal::fsdp {

/// Where a parameter lies. The engine sees only the part that its module has kept, and cuts that again.
struct Placing {
  /// The shard's. Its mesh has the model's axes that the engine does not reduce over, then the replicas, then the
  /// shards.
  TensorSpec spec;
  UnitGroups groups;
  /// The dimension that the engine cuts.
  std::int64_t dim = 0;
  /// The axes along which ranks have copies of the parameter, and compute the same gradient for them.
  std::vector<MeshAxis> copied_along;
  /// Over those axes, and the ones along which its module has cut it.
  std::optional<OuterSpec> outer;
};

/// Places parameters on a model's mesh. All ranks must ask it the same things in the same order, as it makes groups.
/// Whatever does not fit throws std::invalid_argument.
class Placer {
 public:
  Placer(const Mesh& mesh, const ModuleTree& tree, const ShardOptions& options);

  Placing place(const ModuleTree::Leaf& parameter, const UnitOptions& settings);
  /// Those of a parameter that nothing sets apart.
  UnitGroups plain_groups(const UnitOptions& settings);

 private:
  using Axes = std::vector<std::string>;
  struct Division {
    Mesh mesh;
    UnitGroups groups;
  };

  int ranks_along(const Axes& axes) const;
  bool is_data_axis(const std::string& name) const;
  void check_is_own(const MeshAxis& axis, const std::string& user) const;
  void check_sizes(const UnitOptions& settings) const;
  std::vector<Placement> placements_on(const Mesh& mesh, const ModuleTree::Leaf& parameter) const;
  /// Gradients are summed along both. A `shard_size` of 1 replicates.
  const Division& divide(const Axes& replicating, const Axes& sharding, int shard_size, int reshard_size);

  const Mesh& mesh_;
  const ShardOptions& options_;
  Axes data_axes_;
  std::map<std::tuple<Axes, Axes, int, int>, Division> divisions_;
};

}  // namespace shoal::fsdp
