#include "fsdp/nn/initializer.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <stdexcept>

#include "fsdp/runtime/collectives.hpp"
#include "fsdp/runtime/storages.hpp"
#include "fsdp/runtime/tensors.hpp"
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

Initializer::Initializer(const ModuleTree& tree, const ShardOptions& options, c10::Device device)
    : tree_(tree), options_(options), device_(device) {
  for (const auto* leaves : {&tree.parameters, &tree.buffers}) {
    for (const ModuleTree::Leaf& leaf : *leaves) {
      if (leaf.tensor.is_meta() && !options.initialize) {
        throw std::invalid_argument("'" + leaf.names.front() +
                                    "' is on the meta device, so ShardOptions::initialize must be set.");
      }
      if (!leaf.tensor.is_meta() && !leaf.part) continue;
      first_seen_.emplace(leaf.first_node, &leaf);
      last_seen_.emplace(leaf.last_node, &leaf);
    }
  }
}

void Initializer::visit(std::size_t node) {
  if (!options_.initialize) return;
  const PlainOps plain;
  for (auto [entry, end] = first_seen_.equal_range(node); entry != end; ++entry) open(*entry->second);
  options_.initialize(*tree_.nodes[node].module);
  for (auto [entry, end] = last_seen_.equal_range(node); entry != end; ++entry) close(*entry->second);
}

void Initializer::open(const ModuleTree::Leaf& leaf) {
  const at::Tensor& tensor = leaf.tensor;
  if (leaf.part && !tensor.is_meta()) return repoint(tensor, leaf.part->full_tensor(tensor.to(device_)));
  repoint(tensor, at::zeros(leaf.part ? leaf.part->shape() : tensor.sizes(), tensor.options().device(device_)));
  if (!tensor.is_floating_point()) return;
  mark_unfilled(tensor);
  marked_.insert(&leaf);
}

void Initializer::close(const ModuleTree::Leaf& leaf) const {
  if (marked_.contains(&leaf) && is_unfilled(leaf.tensor, leaf.tensor.requires_grad())) {
    throw std::invalid_argument("ShardOptions::initialize did not fill '" + leaf.names.front() + "'.");
  }
  if (!leaf.part) return;
  const at::Tensor whole = dense_on(device_, leaf.tensor).clone();
  const std::string label = c10::str("agree on '", leaf.names.front(), "' of shape ", whole.sizes());
  for (const MeshAxis& axis : leaf.part->mesh().axes())
    Collectives(device_).broadcast({.shard = axis.group}, label, whole);
  repoint(leaf.tensor, leaf.part->local_part(whole));
}

}  // namespace fsdp
}  // namespace shoal
