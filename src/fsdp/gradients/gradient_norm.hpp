#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "shoal/backend/group.hpp"

namespace shoal::fsdp {

/// Gradients that the ranks of some groups, each along one dimension of a mesh, hold between them. A rank
/// takes part in the collectives even if it has none. Sets with the same groups are merged.
struct SpreadGradients {
  std::vector<Group> groups;
  std::vector<at::Tensor> locals;
};

/// A collective. The norm of all the gradients as one vector: a double scalar on `device`, with the same bits on every
/// rank.
at::Tensor gradient_norm(const std::vector<SpreadGradients>& sets, double norm_type, c10::Device device);

/// A collective, for gradients that count once in a norm although the ranks of the groups `across` each have them.
/// Throws `message` unless all those have the same bits. On an accelerator the error comes later.
void check_copies(const std::vector<SpreadGradients>& sets, const std::vector<Group>& across, c10::Device device,
                  const std::string& message);

/// From now on, gradient_norm on the CPU is an ExactNorm.
void take_norms_exactly();
bool takes_norms_exactly();

}  // namespace shoal::fsdp
