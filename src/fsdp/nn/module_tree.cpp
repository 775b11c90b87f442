#include "fsdp/nn/module_tree.hpp"

#include <c10/util/accumulate.h>
#include <torch/nn/modules/embedding.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <unordered_map>

#include "fsdp/model/unit_choice.hpp"
#include "fsdp/unit/own_memory.hpp"
#include "shoal/fsdp/parallel_module.hpp"

namespace shoal::fsdp {
namespace {

using Module = torch::nn::Module;
/// Modules with the same number form one unit.
using Choices = std::unordered_map<const Module*, std::size_t>;

void add_nodes(std::vector<ModuleTree::Node>& nodes, const std::string& name, Module& module, std::size_t parent) {
  const std::size_t index = nodes.size();
  nodes.push_back({name, &module, parent});
  for (const auto& child : module.named_children()) add_nodes(nodes, qualify(name, child.key()), *child.value(), index);
}

template <typename Getter>
std::vector<ModuleTree::Leaf> find_leaves(const std::vector<ModuleTree::Node>& nodes, Getter own_tensors) {
  std::vector<ModuleTree::Leaf> leaves;
  std::unordered_map<const c10::TensorImpl*, std::size_t> known;
  for (std::size_t node = 0; node < nodes.size(); ++node) {
    for (const auto& item : (nodes[node].module->*own_tensors)(/*recurse=*/false)) {
      const auto [entry, is_new] = known.try_emplace(item.value().unsafeGetTensorImpl(), leaves.size());
      if (is_new) leaves.push_back({.tensor = item.value(), .first_node = node});
      leaves[entry->second].names.push_back(qualify(nodes[node].name, item.key()));
      leaves[entry->second].last_node = node;
    }
  }
  return leaves;
}

void mark_ignored(std::vector<ModuleTree::Leaf>& parameters, const std::vector<at::Tensor>& ignored) {
  for (const at::Tensor& tensor : ignored) {
    const auto leaf = std::ranges::find_if(parameters, [&](const auto& known) { return known.tensor.is_same(tensor); });
    if (leaf == parameters.end()) throw std::invalid_argument("An ignored tensor is not a parameter of the model.");
    leaf->ignored = true;
  }
}

void read_declarations(const std::vector<ModuleTree::Node>& nodes, std::vector<ModuleTree::Leaf>& parameters) {
  std::unordered_map<const c10::TensorImpl*, ModuleTree::Leaf*> leaves;
  for (ModuleTree::Leaf& leaf : parameters) leaves[leaf.tensor.unsafeGetTensorImpl()] = &leaf;
  auto by_origin = leaves;
  for (const ModuleTree::Node& node : nodes) {
    const auto* parallel = dynamic_cast<const ParallelModule*>(node.module);
    if (parallel == nullptr) continue;
    const auto leaf_of = [&](const at::Tensor& tensor) -> ModuleTree::Leaf& {
      const auto found = leaves.find(tensor.unsafeGetTensorImpl());
      if (found != leaves.end()) return *found->second;
      throw std::invalid_argument("Module '" + node.name + "' declares a tensor that is not a parameter of the model.");
    };
    for (const auto& [tensor, spec, whole] : parallel->declarations().parts) {
      ModuleTree::Leaf& leaf = leaf_of(tensor);
      leaf.part = spec;
      const ModuleTree::Leaf& first = *by_origin.try_emplace(whole._unsafe_get_target(), &leaf).first->second;
      if (&first == &leaf || !(first.tensor.requires_grad() || tensor.requires_grad())) continue;
      throw std::invalid_argument("Parameters '" + first.names.front() + "' and '" + leaf.names.front() +
                                  "' come from one tensor, and would train apart. For a tied output layer, use the "
                                  "embedding's logits(). To untie them, give one layer a clone.");
    }
    for (const auto& [tensor, axis] : parallel->declarations().partial_gradients) {
      leaf_of(tensor).partial_axes.push_back(axis.name);
    }
  }
}

/// All of the model is known here, so this need not wait for the first pass, when the module has been changed.
void refuse_overlaps(const std::vector<ModuleTree::Leaf>& parameters) {
  std::unordered_multimap<const c10::StorageImpl*, const ModuleTree::Leaf*> by_storage;
  for (const ModuleTree::Leaf& leaf : parameters) {
    if (!leaf.tensor.has_storage() || leaf.tensor.is_nested()) continue;
    const c10::StorageImpl* storage = leaf.tensor.storage().unsafeGetStorageImpl();
    for (auto [entry, end] = by_storage.equal_range(storage); entry != end; ++entry) {
      const ModuleTree::Leaf& other = *entry->second;
      const bool matters =
          (leaf.tensor.requires_grad() || other.tensor.requires_grad()) && !(leaf.ignored && other.ignored);
      if (!matters || !overlap(leaf.tensor, other.tensor)) continue;
      throw std::invalid_argument("Parameters '" + other.names.front() + "' and '" + leaf.names.front() +
                                  "' share their memory, and would train apart once they are sharded. Register one "
                                  "tensor under both names to tie them, or give one a clone.");
    }
    by_storage.emplace(storage, &leaf);
  }
}

Choices choose_by_hand(const ModuleTree& tree, const ShardOptions& options) {
  Choices choices;
  for (std::size_t unit = 0; unit < options.by_hand.size(); ++unit) {
    for (const std::string& name : options.by_hand[unit]) {
      const auto node = std::ranges::find(tree.nodes.begin() + 1, tree.nodes.end(), name, &ModuleTree::Node::name);
      if (node == tree.nodes.end()) throw std::invalid_argument("The model has no submodule named '" + name + "'.");
      if (choices.try_emplace(node->module, unit).first->second != unit) {
        throw std::invalid_argument("Submodule '" + name + "' is listed in two units.");
      }
    }
  }
  return choices;
}

void choose_by_policy(const ModuleTree& tree, const ShardOptions& options, Choices& choices) {
  std::vector<ModuleDescription> modules;
  std::vector<std::int64_t> sizes;
  for (const ModuleTree::Node& node : tree.nodes) modules.push_back({node.parent});
  for (const ModuleTree::Leaf& leaf : tree.parameters) {
    if (leaf.ignored) continue;
    modules[leaf.first_node].parameters.push_back(sizes.size());
    // Parts may differ in size, and all ranks must choose alike.
    sizes.push_back(leaf.part ? c10::multiply_integers(leaf.part->shape()) : leaf.tensor.numel());
  }
  const auto has_any = [](std::size_t /*index*/, std::int64_t numel) { return numel > 0; };
  choose_units(modules, sizes, has_any, [&](std::size_t index, std::int64_t numel) {
    const ModuleTree::Node& node = tree.nodes[index];
    if (!choices.contains(node.module) && numel > 0 && options.units(node.name, *node.module, numel)) {
      choices[node.module] = options.by_hand.size() + index;
    }
    return choices.contains(node.module);
  });
}

bool renormalizes(Module& module) {
  if (const auto* embedding = module.as<torch::nn::Embedding>()) return embedding->options.max_norm().has_value();
  const auto* bag = module.as<torch::nn::EmbeddingBag>();
  return bag != nullptr && bag->options.max_norm().has_value();
}

}  // namespace

std::string qualify(const std::string& prefix, const std::string& name) {
  return prefix.empty() ? name : prefix + "." + name;
}

ModuleTree::ModuleTree(Module& root, const ShardOptions& options) : units(1) {
  add_nodes(nodes, "", root, 0);
  parameters = find_leaves(nodes, &Module::named_parameters);
  buffers = find_leaves(nodes, &Module::named_buffers);
  mark_ignored(parameters, options.ignored);
  read_declarations(nodes, parameters);
  refuse_overlaps(parameters);
  Choices choices = choose_by_hand(*this, options);
  if (options.units) choose_by_policy(*this, options, choices);

  std::unordered_map<std::size_t, std::size_t> unit_of_choice;
  for (Node& node : nodes) {
    node.unit = nodes[node.parent].unit;
    const auto choice = choices.find(node.module);
    if (choice == choices.end()) continue;
    const auto [entry, is_new] = unit_of_choice.try_emplace(choice->second, units.size());
    if (is_new) {
      const bool by_hand = choice->second < options.by_hand.size();
      units.push_back({by_hand ? options.by_hand[choice->second].front() : node.name, node.unit});
    }
    node.unit = entry->second;
  }
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    const Leaf& leaf = parameters[index];
    if (leaf.ignored) continue;
    Division& unit = units[nodes[leaf.first_node].unit];
    unit.parameters.push_back(index);
    unit.writes_weights |= renormalizes(*nodes[leaf.first_node].module) || renormalizes(*nodes[leaf.last_node].module);
  }
}

}  // namespace shoal::fsdp
