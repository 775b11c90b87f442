#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

#include "fsdp/runtime/collectives.hpp"

namespace shoal::fsdp {

/// Gradients that the ranks of some groups, each along one dimension of a mesh, hold between them.
struct SpreadGradients {
  std::vector<Group> groups;
  std::vector<at::Tensor> locals;
};

/// A collective. The norm of all the gradients as one vector: a double scalar on `device`, with the same bits on every
/// rank.
at::Tensor gradient_norm(std::span<const SpreadGradients> sets, double norm_type, c10::Device device,
                         Collectives& collectives);

}  // namespace shoal::fsdp
