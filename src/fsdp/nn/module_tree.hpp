#pragma once

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "shoal/fsdp/mesh.hpp"
#include "shoal/fsdp/sharded_model.hpp"

namespace shoal::fsdp {

/// How a torch::nn module divides into units. Making it changes nothing and communicates nothing.
struct ModuleTree {
  ModuleTree(torch::nn::Module& root, const ShardOptions& options);

  struct Node {
    std::string name;
    torch::nn::Module* module = nullptr;
    std::size_t parent = 0;
    std::size_t unit = 0;
  };

  struct Leaf {
    std::vector<std::string> names;
    at::Tensor tensor;
    /// The first node that holds it decides its unit. The last one is the last to initialize it.
    std::size_t first_node = 0;
    std::size_t last_node = 0;
    bool ignored = false;
    /// What a ParallelModule has declared: that `tensor` is a part of a larger one, and the axes along which its
    /// gradient is a term of a sum.
    std::optional<TensorSpec> part;
    std::vector<std::string> partial_axes;
  };

  struct Division {
    std::string name;
    std::size_t parent = 0;
    std::vector<std::size_t> parameters;
    /// The module renormalizes its weight in forward.
    bool writes_weights = false;
  };

  /// In the order of Module::apply. A module that is registered twice has two nodes.
  std::vector<Node> nodes;
  std::vector<Leaf> parameters;
  std::vector<Leaf> buffers;
  /// The root unit comes first, and every unit after its parent.
  std::vector<Division> units;
};

/// "prefix.name", or "name" under the root.
std::string qualify(const std::string& prefix, const std::string& name);

}  // namespace shoal::fsdp
