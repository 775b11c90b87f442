#pragma once

#include <c10/core/Device.h>

#include <cstddef>
#include <map>
#include <set>

#include "fsdp/nn/module_tree.hpp"
#include "shoal/fsdp/sharded_model.hpp"

namespace shoal::fsdp {

/// Calls ShardOptions::initialize, one module at a time. It gives memory to tensors on the meta device, and checks that
/// they are filled. A parameter of which a module keeps a part is whole meanwhile, so that it draws what one process
/// would.
class Initializer {
 public:
  Initializer(const ModuleTree& tree, const ShardOptions& options, c10::Device device);

  /// A collective, for each node in order.
  void visit(std::size_t node);

 private:
  void open(const ModuleTree::Leaf& leaf);
  void close(const ModuleTree::Leaf& leaf) const;

  const ModuleTree& tree_;
  const ShardOptions& options_;
  c10::Device device_;
  std::multimap<std::size_t, const ModuleTree::Leaf*> first_seen_;
  std::multimap<std::size_t, const ModuleTree::Leaf*> last_seen_;
  std::set<const ModuleTree::Leaf*> marked_;
};

}  // namespace shoal::fsdp
