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

ModelShard shard_of_unit(const ModuleTree& tree, const ModuleUnit& made, std::size_t piece) {
  Unit& unit = *made.unit;
  const std::size_t first = unit.parameters_in(piece).front();
  const ModuleTree::Leaf& parameter = tree.parameters[made.parameters[first]];
  const Placing& placing = made.placings[first];
  ModelShard result{
      parameter.names.front(),         unit.shards()[piece], placing.spec, &unit.controls(), {}, placing.copied_along,
      made.groups.replicas.has_value()};
  for (const MeshAxis& axis : placing.copied_along) result.shard.primary &= axis.group.rank() == 0;
  for (std::size_t axis = 0; parameter.part && axis < parameter.part->placements().size(); ++axis) {
    const MeshAxis& along = parameter.part->mesh().axes()[axis];
    if (parameter.part->placements()[axis].is_shard() && along.group.size() > 1) result.cut_along.push_back(along);
  }
  if (unit.options().use_orig_params) {
    result.shard.slices = {slice_of(parameter, placing.spec)};
  } else {
    std::vector<Placement> placements(placing.spec.placements().size(), Placement::replicate());
    if (made.groups.shard) placements.back() = Placement::shard(0);
    result.spec = {placing.spec.mesh(), placements, {unit.flat_numel(piece)}};
  }
  return result;
}

ModelShard ignored_shard(const ModuleTree::Leaf& parameter, const Mesh& mesh) {
  const TensorSpec spec = parameter.part.value_or(TensorSpec(Mesh(), {}, parameter.tensor.sizes().vec()));
  const bool primary = std::ranges::all_of(mesh.axes(), [&](const MeshAxis& axis) {
    const bool cuts = std::ranges::count(spec.cutting_groups(), axis.group.backend(), &Group::backend) > 0;
    return cuts || axis.group.rank() == 0;
  });
  return {parameter.names.front(), {parameter.tensor, parameter.tensor, {slice_of(parameter, spec)}, primary}, spec};
}

}  // namespace

std::vector<ModelShard> list_shards(const ModuleTree& tree, std::span<const ModuleUnit> units, const Mesh& mesh) {
  std::map<std::size_t, ModelShard> by_first_parameter;
  int flat_shards = 0;
  for (const ModuleUnit& made : units) {
    if (!made.is_companion) flat_shards = 0;
    for (std::size_t piece = 0; piece < made.unit->shards().size(); ++piece) {
      ModelShard shard = shard_of_unit(tree, made, piece);
      if (!made.unit->options().use_orig_params) {
        shard.name = qualify(made.unit->name(), "_flat_param_" + std::to_string(flat_shards++));
      }
      by_first_parameter.emplace(made.parameters[made.unit->parameters_in(piece).front()], std::move(shard));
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
