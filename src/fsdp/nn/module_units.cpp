#include "fsdp/nn/module_units.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "fsdp/nn/initializer.hpp"
#include "fsdp/runtime/storages.hpp"
#include "fsdp/runtime/tensors.hpp"
#include "fsdp/unit/first_values.hpp"
#include "fsdp/unit/settings.hpp"

namespace shoal::fsdp {
namespace {

std::vector<Parameter> parameters_of(const ModuleTree& tree, const std::vector<std::size_t>& indices) {
  std::vector<Parameter> parameters;
  parameters.reserve(indices.size());
  for (const std::size_t index : indices)
    parameters.push_back({tree.parameters[index].names, tree.parameters[index].tensor});
  return parameters;
}

std::vector<NamedOptions> settle_options(const ModuleTree& tree, const ShardOptions& options) {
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
    check_unit(parameters_of(tree, unit.parameters), settings);
    result.push_back({unit.name, settings});
  }
  check_shared_settings(result);
  return result;
}

/// The first has the division's ordinary parameters, unless there are only others.
std::vector<ModuleUnit> share_out(const ModuleTree& tree, const ModuleTree::Division& division,
                                  const UnitOptions& settings, Placer& placer) {
  std::vector<ModuleUnit> shares{{.groups = placer.plain_groups(settings)}};
  for (const std::size_t parameter : division.parameters) {
    Placing placing = placer.place(tree.parameters[parameter], settings);
    auto share =
        std::ranges::find_if(shares, [&](const auto& each) { return same_groups(each.groups, placing.groups); });
    if (share == shares.end()) share = shares.insert(share, {.groups = placing.groups, .is_companion = true});
    share->parameters.push_back(parameter);
    share->placings.push_back(std::move(placing));
  }
  if (shares.size() > 1 && shares.front().parameters.empty()) shares.erase(shares.begin());
  shares.front().is_companion = false;
  return shares;
}

void make_division(const ModuleTree& tree, const NamedOptions& settings, std::vector<ModuleUnit>& shares) {
  for (ModuleUnit& share : shares) {
    std::vector<Parameter> parameters = parameters_of(tree, share.parameters);
    for (std::size_t index = 0; index < parameters.size(); ++index) {
      const Placing& placing = share.placings[index];
      take_first_copy(tree.parameters[share.parameters[index]], placing.copied_along, *settings.options.device);
      parameters[index].dim = placing.dim;
    }
    const std::shared_ptr<Unit> leader = shares.front().unit;
    share.unit = std::make_shared<Unit>(settings.name, parameters, share.groups, settings.options, leader.get());
    share.unit->use_plain_shards();
    if (leader) leader->accompany(share.unit);
  }
}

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

std::vector<ModuleUnit> make_units(const ModuleTree& tree, const Mesh& mesh, const ShardOptions& options) {
  const std::vector<NamedOptions> settings = settle_options(tree, options);
  const c10::Device device = *settings.front().options.device;
  Initializer initializer(tree, options, device);
  Placer placer(mesh, tree, options);
  std::vector<std::vector<ModuleUnit>> divisions;
  // A unit is sharded, and its whole parameters freed, as soon as the last module that holds one is initialized.
  std::multimap<std::size_t, std::size_t> complete_after;
  for (std::size_t unit = 0; unit < tree.units.size(); ++unit) {
    divisions.push_back(share_out(tree, tree.units[unit], settings[unit].options, placer));
    std::size_t last = 0;
    for (const std::size_t parameter : tree.units[unit].parameters)
      last = std::max(last, tree.parameters[parameter].last_node);
    complete_after.emplace(last, unit);
  }

  for (std::size_t node = 0; node < tree.nodes.size(); ++node) {
    initializer.visit(node);
    for (auto [entry, end] = complete_after.equal_range(node); entry != end; ++entry) {
      make_division(tree, settings[entry->second], divisions[entry->second]);
    }
  }
  for (std::size_t unit = 1; unit < divisions.size(); ++unit) {
    divisions[tree.units[unit].parent].front().unit->contain(divisions[unit].front().unit);
  }
  if (options.sync_buffers) sync_buffers(tree, mesh.world(), device);
  for (const ModuleTree::Leaf& buffer : tree.buffers) {
    place_buffer(buffer.tensor, settings[tree.nodes[buffer.first_node].unit].options);
  }
  std::vector<ModuleUnit> units;
  for (std::vector<ModuleUnit>& shares : divisions) std::ranges::move(shares, std::back_inserter(units));
  return units;
}

}  // namespace shoal::fsdp
