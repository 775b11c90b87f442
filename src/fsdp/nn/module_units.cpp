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

std::shared_ptr<Unit> make_unit(const ModuleTree& tree, const ModuleTree::Division& division,
                                const std::vector<Placing>& placings, const UnitGroups& groups,
                                const UnitOptions& settings) {
  std::vector<Parameter> parameters = parameters_of(tree, division.parameters);
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    parameters[index].dim = placings[index].dim;
    parameters[index].groups = placings[index].groups;
    parameters[index].outer = placings[index].outer;
  }
  auto unit = std::make_shared<Unit>(UnitDescription{division.name, std::move(parameters), groups, settings});
  const auto has_copies = [](const Placing& placing) { return !placing.copied_along.empty(); };
  if (std::ranges::any_of(placings, has_copies)) unit->agree_on_values();
  return unit;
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
  std::vector<ModuleUnit> units(tree.units.size());
  std::vector<UnitGroups> groups;
  // A unit is sharded, and its whole parameters freed, as soon as the last module that holds one is initialized.
  std::multimap<std::size_t, std::size_t> complete_after;
  for (std::size_t unit = 0; unit < tree.units.size(); ++unit) {
    groups.push_back(placer.plain_groups(settings[unit].options));
    std::size_t last = 0;
    for (const std::size_t parameter : tree.units[unit].parameters) {
      units[unit].placings.push_back(placer.place(tree.parameters[parameter], settings[unit].options));
      last = std::max(last, tree.parameters[parameter].last_node);
    }
    complete_after.emplace(last, unit);
  }

  for (std::size_t node = 0; node < tree.nodes.size(); ++node) {
    initializer.visit(node);
    for (auto [entry, end] = complete_after.equal_range(node); entry != end; ++entry) {
      const std::size_t unit = entry->second;
      units[unit].unit = make_unit(tree, tree.units[unit], units[unit].placings, groups[unit], settings[unit].options);
    }
  }
  for (std::size_t unit = 1; unit < units.size(); ++unit)
    units[tree.units[unit].parent].unit->contain(units[unit].unit);
  if (options.sync_buffers) sync_buffers(tree, mesh.world(), device);
  for (const ModuleTree::Leaf& buffer : tree.buffers) {
    place_buffer(buffer.tensor, settings[tree.nodes[buffer.first_node].unit].options);
  }
  return units;
}

}  // namespace shoal::fsdp
