#include "fsdp/nn/module_units.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <map>
#include <stdexcept>
#include <utility>

#include "fsdp/runtime/storages.hpp"
#include "fsdp/runtime/tensors.hpp"
#include "fsdp/unit/first_values.hpp"
#include "fsdp/unit/settings.hpp"
#include "fsdp/unit/unfilled.hpp"

namespace shoal {

void defer(torch::nn::Module& module) {
  const fsdp::PlainOps plain;
  for (const std::vector<at::Tensor>& tensors : {module.parameters(), module.buffers()}) {
    for (const at::Tensor& tensor : tensors) {
      fsdp::repoint(tensor, at::empty(tensor.sizes(), tensor.options().device(c10::kMeta)));
    }
  }
}

namespace fsdp {
namespace {

/// Makes each subgroup once, so that units with the same sizes share it.
class MeshMaker {
 public:
  MeshMaker(const Group& world, const ShardOptions& options) : world_(world), options_(options) {}

  UnitGroups make(const UnitOptions& settings) {
    const int size = settings.shard_size == 0 ? world_.size() : settings.shard_size;
    UnitGroups mesh;
    if (settings.shard_size != 1) mesh.shard = group(size, 1);
    if (settings.shard_size == 1 || size < world_.size()) mesh.replicas = group(world_.size() / size, size);
    if (needs_reshard_group(settings.reshard_size, size)) mesh.reshard = group(settings.reshard_size, 1);
    return mesh;
  }

 private:
  /// This rank's group, when the world is divided into groups of `size` ranks that are `stride` apart.
  Group group(int size, int stride) {
    if (size == world_.size()) return world_;
    if (const auto made = groups_.find({size, stride}); made != groups_.end()) return made->second;
    std::optional<Group> mine;
    for (int first = 0; first < world_.size(); ++first) {
      if (first / stride % size != 0) continue;
      std::vector<int> members(size);
      std::ranges::generate(members, [next = first - stride, stride]() mutable { return next += stride; });
      const bool member = std::ranges::find(members, world_.rank()) != members.end();
      std::optional<Group> made;
      if (options_.make_group) {
        made = options_.make_group(members);
      } else if (member) {
        made = world_.split(members);
      }
      if (member) mine = made;
    }
    if (!mine || mine->size() != size) throw std::invalid_argument("make_group must return the group to its members.");
    return groups_.emplace(std::pair(size, stride), *mine).first->second;
  }

  const Group& world_;
  const ShardOptions& options_;
  std::map<std::pair<int, int>, Group> groups_;
};

void check_sizes(const UnitOptions& settings, int world_size) {
  const auto divides = [](int part, int whole) { return part == 0 || (part > 0 && whole % part == 0); };
  if (!divides(settings.shard_size, world_size)) {
    throw std::invalid_argument(
        c10::str("shard_size is ", settings.shard_size, ", which does not divide the world's ", world_size, " ranks."));
  }
  const int size = settings.shard_size == 0 ? world_size : settings.shard_size;
  if (!divides(settings.reshard_size, size)) {
    throw std::invalid_argument(c10::str("reshard_size is ", settings.reshard_size, ", which does not divide the ",
                                         size, " ranks that the unit is sharded over."));
  }
}

std::vector<Parameter> parameters_of(const ModuleTree& tree, const std::vector<std::size_t>& indices) {
  std::vector<Parameter> parameters;
  parameters.reserve(indices.size());
  for (const std::size_t index : indices)
    parameters.push_back({tree.parameters[index].names, tree.parameters[index].tensor});
  return parameters;
}

std::vector<NamedOptions> settle_options(const ModuleTree& tree, const Group& world, const ShardOptions& options) {
  std::vector<Parameter> all;
  for (const ModuleTree::Division& unit : tree.units) {
    std::ranges::move(parameters_of(tree, unit.parameters), std::back_inserter(all));
  }
  const c10::Device device = compute_device(all, options.settings);

  std::vector<NamedOptions> result;
  for (const ModuleTree::Division& unit : tree.units) {
    UnitOptions settings = options.settings;
    settings.device = device;
    settings.writes_weights |= unit.writes_weights;
    if (options.configure) options.configure(unit.name, settings);
    settings.device = compute_device(all, settings);
    check_sizes(settings, world.size());
    check_unit(parameters_of(tree, unit.parameters), settings);
    result.push_back({unit.name, settings});
  }
  check_shared_settings(result);
  return result;
}

/// Gives memory to tensors on the meta device, one module at a time, and checks that they are filled.
class Initializer {
 public:
  Initializer(const ModuleTree& tree, const ShardOptions& options, c10::Device device)
      : tree_(tree), options_(options), device_(device) {
    for (const auto* leaves : {&tree.parameters, &tree.buffers}) {
      for (const ModuleTree::Leaf& leaf : *leaves) {
        if (!leaf.tensor.is_meta()) continue;
        if (!options.initialize) {
          throw std::invalid_argument("'" + leaf.names.front() +
                                      "' is on the meta device, so ShardOptions::initialize must be set.");
        }
        first_seen_.emplace(leaf.first_node, &leaf);
        last_seen_.emplace(leaf.last_node, &leaf);
      }
    }
  }

  void visit(std::size_t node) const {
    if (!options_.initialize) return;
    const PlainOps plain;
    for (auto [entry, end] = first_seen_.equal_range(node); entry != end; ++entry) {
      const at::Tensor& tensor = entry->second->tensor;
      repoint(tensor, at::zeros(tensor.sizes(), tensor.options().device(device_)));
      if (tensor.is_floating_point()) mark_unfilled(tensor);
    }
    options_.initialize(*tree_.nodes[node].module);
    for (auto [entry, end] = last_seen_.equal_range(node); entry != end; ++entry) {
      const at::Tensor& tensor = entry->second->tensor;
      if (!tensor.is_floating_point() || !is_unfilled(tensor, tensor.requires_grad())) continue;
      throw std::invalid_argument("ShardOptions::initialize did not fill '" + entry->second->names.front() + "'.");
    }
  }

 private:
  const ModuleTree& tree_;
  const ShardOptions& options_;
  c10::Device device_;
  std::multimap<std::size_t, const ModuleTree::Leaf*> first_seen_;
  std::multimap<std::size_t, const ModuleTree::Leaf*> last_seen_;
};

void sync_buffers(const ModuleTree& tree, const Group& world, c10::Device device) {
  std::vector<at::Tensor> buffers;
  std::vector<std::string> names;
  for (const ModuleTree::Leaf& buffer : tree.buffers) {
    if (buffer.tensor.layout() != c10::kStrided) continue;
    buffers.push_back(buffer.tensor);
    names.push_back(buffer.names.front());
  }
  const std::vector<at::Tensor> agreed = agree_on_copies(buffers, names, {.shard = world}, device, /*replace=*/true);
  for (std::size_t index = 0; index < buffers.size(); ++index) {
    if (!agreed[index].is_same(buffers[index])) repoint(buffers[index], agreed[index]);
  }
}

void place_buffer(const at::Tensor& buffer, const UnitOptions& settings) {
  const PlainOps plain;
  const c10::ScalarType own = buffer.scalar_type();
  const c10::ScalarType dtype = buffer.is_floating_point() ? settings.mixed_precision.buffer_dtype.value_or(own) : own;
  if (dtype != own || buffer.device() != settings.device) repoint(buffer, buffer.to(*settings.device, dtype));
}

}  // namespace

std::vector<std::shared_ptr<Unit>> make_units(const ModuleTree& tree, const Group& world, const ShardOptions& options) {
  const std::vector<NamedOptions> settings = settle_options(tree, world, options);
  const c10::Device device = *settings.front().options.device;
  const Initializer initializer(tree, options, device);
  MeshMaker maker(world, options);
  std::vector<UnitGroups> meshes;
  // A unit is sharded, and its whole parameters freed, as soon as the last module that holds one is initialized.
  std::multimap<std::size_t, std::size_t> complete_after;
  for (std::size_t unit = 0; unit < tree.units.size(); ++unit) {
    meshes.push_back(maker.make(settings[unit].options));
    std::size_t last = 0;
    for (const std::size_t parameter : tree.units[unit].parameters)
      last = std::max(last, tree.parameters[parameter].last_node);
    complete_after.emplace(last, unit);
  }

  std::vector<std::shared_ptr<Unit>> units(tree.units.size());
  for (std::size_t node = 0; node < tree.nodes.size(); ++node) {
    initializer.visit(node);
    for (auto [entry, end] = complete_after.equal_range(node); entry != end; ++entry) {
      const std::size_t unit = entry->second;
      units[unit] = std::make_shared<Unit>(tree.units[unit].name, parameters_of(tree, tree.units[unit].parameters),
                                           meshes[unit], settings[unit].options);
      units[unit]->use_plain_shards();
    }
  }
  for (std::size_t unit = 1; unit < units.size(); ++unit) units[tree.units[unit].parent]->contain(units[unit]);
  if (options.sync_buffers) sync_buffers(tree, world, device);
  for (const ModuleTree::Leaf& buffer : tree.buffers) {
    place_buffer(buffer.tensor, settings[tree.nodes[buffer.first_node].unit].options);
  }
  return units;
}

}  // namespace fsdp
}  // namespace shoal
