#include "fsdp/nn/model_shards.hpp"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <map>
#include <utility>

namespace shoal::fsdp {
namespace {

ShardSlice slice_of(const ModuleTree::Leaf& parameter, const TensorSpec& spec) {
  ShardSlice slice{.names = parameter.names,
                   .shape = spec.shape(),
                   .count = c10::multiply_integers(shape_of(spec.region())),
                   .region = spec.region()};
  for (std::size_t dim = 0; slice.count > 0 && dim < slice.shape.size(); ++dim) {
    slice.first = slice.first * slice.shape[dim] + slice.region[dim].front().first;
  }
  return slice;
}

ModelShard shard_of_unit(const ModuleTree::Leaf& first, const Placing& placing, const Unit& unit, std::size_t index) {
  ModelShard result{first.names.front(), unit.shard(index), placing.spec, false, placing.copied_along};
  for (const MeshAxis& axis : placing.copied_along) result.shard.primary &= axis.group.rank() == 0;
  if (unit.options().use_orig_params) {
    result.shard.slices = {slice_of(first, placing.spec)};
  } else {
    std::vector<Placement> placements(placing.spec.placements().size(), Placement::replicate());
    if (placing.groups.shard) placements.back() = Placement::shard(0);
    result.name = qualify(unit.name(), "_flat_param_" + std::to_string(index));
    result.spec = {placing.spec.mesh(), placements, {unit.flat_numel(index)}};
  }
  return result;
}

ModelShard ignored_shard(const ModuleTree::Leaf& parameter, const Mesh& mesh) {
  const TensorSpec spec = parameter.part.value_or(TensorSpec(Mesh(), {}, parameter.tensor.sizes().vec()));
  const bool primary = std::ranges::all_of(mesh.axes(), [&](const MeshAxis& axis) {
    const bool cuts = std::ranges::count(spec.cutting_groups(), axis.group.backend(), &Group::backend) > 0;
    return cuts || axis.group.rank() == 0;
  });
  return {
      parameter.names.front(), {parameter.tensor, parameter.tensor, {slice_of(parameter, spec)}, primary}, spec, true};
}

}  // namespace

std::vector<ModelShard> list_shards(const ModuleTree& tree, std::span<const ModuleUnit> units, const Mesh& mesh) {
  std::map<std::size_t, ModelShard> by_first_parameter;
  for (std::size_t division = 0; division < units.size(); ++division) {
    const auto& [unit, placings] = units[division];
    for (std::size_t index = 0; index < unit->shard_count(); ++index) {
      const std::size_t first = unit->parameters_in(index).front();
      const std::size_t parameter = tree.units[division].parameters[first];
      by_first_parameter.emplace(parameter, shard_of_unit(tree.parameters[parameter], placings[first], *unit, index));
    }
  }
  std::vector<ModelShard> shards;
  shards.reserve(by_first_parameter.size());
  for (auto& [first, shard] : by_first_parameter) shards.push_back(std::move(shard));
  for (const ModuleTree::Leaf& leaf : tree.parameters) {
    if (leaf.ignored) shards.push_back(ignored_shard(leaf, mesh));
  }
  return shards;
}

}  // namespace shoal::fsdp
