#include "fsdp/nn/placing.hpp"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "shoal/fsdp/parallel_module.hpp"

namespace shoal::fsdp {
namespace {

bool is_among(const std::vector<std::string>& names, const std::string& name) {
  return std::ranges::find(names, name) != names.end();
}

std::string unused_name(std::string name, const Mesh& mesh) {
  while (std::ranges::count(mesh.axes(), name, &MeshAxis::name) > 0) name += '_';
  return name;
}

/// The axes along which the parameter's module has cut it.
std::vector<std::string> cutting_axes(const ModuleTree::Leaf& parameter) {
  std::vector<std::string> names;
  for (std::size_t axis = 0; parameter.part && axis < parameter.part->placements().size(); ++axis) {
    if (parameter.part->placements()[axis].is_shard()) names.push_back(parameter.part->mesh().axes()[axis].name);
  }
  return names;
}

}  // namespace

Placer::Placer(const Mesh& mesh, const ModuleTree& tree, const ShardOptions& options)
    : mesh_(mesh), options_(options), data_axes_(options.replicate_axes) {
  data_axes_.insert(data_axes_.end(), options.shard_axes.begin(), options.shard_axes.end());
  if (data_axes_.empty()) {
    throw std::invalid_argument(
        "Name the mesh's axes whose ranks see different data, in ShardOptions::shard_axes or replicate_axes. Such an "
        "axis may have the size 1.");
  }
  for (const std::string& name : data_axes_) {
    mesh.index_of(name);
    if (std::ranges::count(data_axes_, name) > 1)
      throw std::invalid_argument("The axis '" + name + "' is named twice.");
  }
  for (const ModuleTree::Node& node : tree.nodes) {
    const auto* parallel = dynamic_cast<const ParallelModule*>(node.module);
    if (parallel == nullptr) continue;
    const std::string title = node.name.empty() ? "The model" : "Module '" + node.name + "'";
    for (const MeshAxis& axis : parallel->declarations().same_data) {
      check_is_own(axis, title);
      if (!is_data_axis(axis.name)) continue;
      throw std::invalid_argument(title + " needs the same batch on all ranks along '" + axis.name +
                                  "', so that cannot be among shard_axes or replicate_axes.");
    }
  }
  for (const ModuleTree::Leaf& leaf : tree.parameters) {
    if (!leaf.part) continue;
    const std::string title = "Parameter '" + leaf.names.front() + "'";
    for (const MeshAxis& axis : leaf.part->mesh().axes()) check_is_own(axis, title);
    if (!std::ranges::is_sorted(cutting_axes(leaf), {}, [&](const std::string& name) { return mesh.index_of(name); })) {
      throw std::invalid_argument(title + " must list its axes in the order of the mesh.");
    }
    if (leaf.tensor.sizes() != shape_of(leaf.part->region())) {
      throw std::invalid_argument(c10::str(title, " has the shape ", leaf.tensor.sizes(),
                                           ", but was registered as a part ", "of shape ",
                                           c10::IntArrayRef(shape_of(leaf.part->region())), "."));
    }
  }
}

int Placer::ranks_along(const Axes& axes) const {
  int ranks = 1;
  for (const std::string& name : axes) ranks *= mesh_[name].group.size();
  return ranks;
}

bool Placer::is_data_axis(const std::string& name) const { return is_among(data_axes_, name); }

void Placer::check_is_own(const MeshAxis& axis, const std::string& user) const {
  if (std::ranges::count(mesh_.axes(), axis) > 0) return;
  throw std::invalid_argument(user + " uses the axis '" + axis.name + "' of another mesh than the model's. Give " +
                              "fully_shard the mesh that the modules were built on.");
}

void Placer::check_sizes(const UnitOptions& settings) const {
  const auto divides = [](int part, int whole) { return part == 0 || (part > 0 && whole % part == 0); };
  const int ranks = ranks_along(options_.shard_axes);
  if (!divides(settings.shard_size, ranks)) {
    throw std::invalid_argument(c10::str("shard_size is ", settings.shard_size, ", which does not divide the ", ranks,
                                         " ranks that the model is sharded over."));
  }
  const int size = settings.shard_size == 0 ? ranks : settings.shard_size;
  if (!divides(settings.reshard_size, size)) {
    throw std::invalid_argument(c10::str("reshard_size is ", settings.reshard_size, ", which does not divide the ",
                                         size, " ranks that the unit is sharded over."));
  }
}

const Placer::Division& Placer::divide(const Axes& replicating, const Axes& sharding, int shard_size,
                                       int reshard_size) {
  const auto key = std::tuple(replicating, sharding, shard_size, reshard_size);
  if (const auto known = divisions_.find(key); known != divisions_.end()) return known->second;

  Axes reduced = replicating;
  reduced.insert(reduced.end(), sharding.begin(), sharding.end());
  // A parameter may have fewer ranks to be sharded over than its unit.
  const int shards = std::gcd(shard_size, ranks_along(sharding));
  const int reshards = std::gcd(reshard_size, shards);
  const bool has_replicas = shard_size == 1 || shards < ranks_along(reduced);
  const std::string replicas_name = unused_name("replicas", mesh_);
  const std::string shards_name = unused_name("shards", mesh_);
  std::vector<Mesh::AxisSize> axes;
  if (has_replicas) axes.push_back({replicas_name, -1});
  if (shard_size != 1) axes.push_back({shards_name, shards});

  Division division{mesh_.regroup(reduced, axes), {.data_ranks = ranks_along(data_axes_)}};
  if (has_replicas) division.groups.replicas = division.mesh[replicas_name].group;
  if (shard_size != 1) division.groups.shard = division.mesh[shards_name].group;
  if (needs_reshard_group(reshards, shards)) {
    const std::string inner = unused_name("reshards", mesh_);
    division.groups.reshard = division.mesh.regroup({shards_name}, {{shards_name, -1}, {inner, reshards}})[inner].group;
  }
  return divisions_.emplace(key, std::move(division)).first->second;
}

UnitGroups Placer::plain_groups(const UnitOptions& settings) {
  check_sizes(settings);
  const int shard_size = options_.shard_axes.empty() ? 1 : settings.shard_size;
  return divide(options_.replicate_axes, options_.shard_axes, shard_size, settings.reshard_size).groups;
}

std::vector<Placement> Placer::placements_on(const Mesh& mesh, const ModuleTree::Leaf& parameter) const {
  std::vector<Placement> placements(mesh.axes().size(), Placement::replicate());
  for (const std::string& name : cutting_axes(parameter)) {
    placements[mesh.index_of(name)] = parameter.part->placements()[parameter.part->mesh().index_of(name)];
  }
  return placements;
}

Placing Placer::place(const ModuleTree::Leaf& parameter, const UnitOptions& settings) {
  const std::string& name = parameter.names.front();
  const auto refuse = [&](const auto&... reason) {
    throw std::invalid_argument(c10::str("Parameter '", name, "' ", reason...));
  };
  const std::vector<std::int64_t> shape = parameter.part ? parameter.part->shape() : parameter.tensor.sizes().vec();
  const std::int64_t dims = std::max<std::int64_t>(std::ssize(shape), 1);
  const ShardPlacement wanted = options_.placement ? options_.placement(name, shape) : ShardPlacement();
  const std::int64_t given = wanted.placement.dim();
  if (!wanted.placement.is_replicate() &&
      (wanted.placement != Placement::shard(given) || given < -dims || given >= dims)) {
    refuse("has the shape ", c10::IntArrayRef(shape), ", and cannot be placed as ", wanted.placement,
           ". Give it replicate(), or a plain shard() of one of its dimensions.");
  }
  const std::int64_t first_dim = wanted.placement.normalized(dims).dim();
  const Axes cutting = cutting_axes(parameter);
  if (!settings.use_orig_params && (first_dim != 0 || !cutting.empty())) {
    refuse("has a placement of its own, which needs use_orig_params.");
  }

  Axes sharding = wanted.shard_axes.value_or(options_.shard_axes);
  for (const std::string& axis : sharding) {
    if (!is_data_axis(axis)) refuse("cannot be sharded over '", axis, "', which is not among the model's data axes.");
  }
  const bool replicates = wanted.placement.is_replicate() || sharding.empty();
  std::erase_if(sharding, [&](const std::string& axis) { return is_among(cutting, axis); });
  Axes replicating = data_axes_;
  std::erase_if(replicating,
                [&](const std::string& axis) { return is_among(cutting, axis) || is_among(sharding, axis); });
  std::vector<MeshAxis> copied_along;
  for (const MeshAxis& axis : mesh_.axes()) {
    const bool is_summed = is_among(parameter.partial_axes, axis.name);
    if (is_summed && is_among(cutting, axis.name))
      refuse("is cut along '", axis.name, "', so it has no copies to sum.");
    if (axis.group.size() == 1 || is_data_axis(axis.name) || is_among(cutting, axis.name)) continue;
    is_summed ? replicating.push_back(axis.name) : copied_along.push_back(axis);
  }
  std::optional<OuterSpec> outer;
  std::vector<MeshAxis> outer_axes = copied_along;
  for (const std::string& axis : cutting) outer_axes.push_back(mesh_[axis]);
  if (const Mesh along(outer_axes); !outer_axes.empty()) {
    outer = {{along, placements_on(along, parameter), shape}, std::vector<std::size_t>(outer_axes.size())};
    std::iota(outer->axes.begin(), outer->axes.end(), 0);
  }

  // Where no placement describes a cut of the wanted dimension, another is cut, or failing that none.
  if (!replicates && settings.shard_size != 1) {
    const auto& [mesh, groups] = divide(replicating, sharding, settings.shard_size, settings.reshard_size);
    std::vector<Placement> placements = placements_on(mesh, parameter);
    if (shape.empty()) return {{mesh, placements, shape}, groups, 0, copied_along, outer};
    for (std::int64_t turn = 0; turn < dims; ++turn) {
      const std::int64_t dim = (first_dim + turn) % dims;
      const std::optional<Placement> last = shard_last(shape, placements, mesh.shape(), placements.size() - 1, dim);
      if (!last) continue;
      placements.back() = *last;
      return {{mesh, placements, shape}, groups, dim, copied_along, outer};
    }
  }
  const auto& [mesh, groups] = divide(replicating, sharding, 1, 0);
  return {{mesh, placements_on(mesh, parameter), shape}, groups, 0, copied_along, outer};
}

}  // namespace shoal::fsdp
