#include "fsdp/nn/clipping.hpp"

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "fsdp/gradients/gradient_norm.hpp"
#include "fsdp/runtime/tensors.hpp"

namespace shoal::fsdp {
namespace {

/// Copies count once, and nothing else would notice if they trained apart. An accelerator's kernels need not repeat
/// their bits, so there they are trusted, as DTensor's Replicate is.
void check_copies_along(const MeshAxis& axis, std::span<const ModelShard> shards, const Mesh& mesh) {
  SpreadGradients copies;
  for (const ModelShard& each : shards) {
    if (std::ranges::count(each.copied_along, axis) == 0) continue;
    copies.locals.push_back(each.shard.parameter.grad());
  }
  if (copies.locals.empty()) return;
  for (const MeshAxis& other : mesh.axes()) {
    if (other != axis) copies.groups.push_back(other.group);
  }
  check_copies({copies}, {axis.group}, c10::kCPU,
               c10::str("The ranks along '", axis.name, "' have different gradients for parameters of which each has ",
                        "a copy. Give them the same batch and the same seed. If each works on a part of the batch, ",
                        "declare those parameters with ParallelModule::sum_gradients."));
}

}  // namespace

at::Tensor clip_gradients(std::span<const ModelShard> shards, const Mesh& mesh, c10::Device device, double max_norm,
                          double norm_type) {
  if (!(max_norm >= 0)) throw std::invalid_argument(c10::str("max_norm must not be negative, but is ", max_norm, "."));
  constexpr double against_zero = 1e-6;
  const PlainOps plain;
  std::vector<SpreadGradients> sets;
  for (const ModelShard& each : shards) {
    if (!each.is_ignored) sets.push_back({each.spec.cutting_groups(), {each.shard.parameter.grad()}});
  }
  for (const MeshAxis& axis : mesh.axes()) {
    if (device.is_cpu()) check_copies_along(axis, shards, mesh);
  }
  const at::Tensor norm = gradient_norm(sets, norm_type, device);
  at::Tensor factor = norm.add(against_zero).reciprocal_().mul_(max_norm).clamp_max_(1);
  // On the CPU, looking costs nothing and may save a pass over all gradients.
  if (factor.is_cpu() && factor.item<double>() == 1) return norm;
  for (const SpreadGradients& set : sets) {
    for (const at::Tensor& gradient : set.locals) {
      if (!gradient.defined()) continue;
      factor = factor.to(gradient.device());
      gradient.mul_(factor);
    }
  }
  return norm;
}

}  // namespace shoal::fsdp
