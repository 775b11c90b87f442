#include "fsdp/nn/clipping.hpp"

#include <ATen/ops/_assert_async.h>

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "fsdp/gradients/gradient_norm.hpp"
#include "fsdp/runtime/tensors.hpp"
#include "shoal/backend/label.hpp"

namespace shoal::fsdp {
namespace {

/// A rank takes part in a set's collectives even if it has none of its gradients.
std::vector<SpreadGradients> by_cutting_groups(std::span<const ModelShard> shards) {
  std::vector<SpreadGradients> sets(1);
  for (const ModelShard& each : shards) {
    if (each.controls == nullptr) continue;
    const std::vector<Group> groups = each.spec.cutting_groups();
    auto set = std::ranges::find_if(sets, [&](const SpreadGradients& candidate) {
      return std::ranges::equal(candidate.groups, groups, {}, &Group::backend, &Group::backend);
    });
    if (set == sets.end()) set = sets.insert(set, {groups});
    if (const at::Tensor& gradient = each.shard.parameter.grad(); gradient.defined()) set->locals.push_back(gradient);
  }
  return sets;
}

/// Copies count once, and nothing else would notice if they trained apart. Devices may round them differently, so their
/// norms are compared, and not their bits.
void check_copies(std::span<const ModelShard> shards, const Mesh& mesh, const MeshAxis& axis, const at::Tensor& norm,
                  Collectives& collectives) {
  constexpr double of_own_norm = 1e-2;
  constexpr double of_whole_norm = 1e-5;
  std::vector<SpreadGradients> copies(1);
  bool has_copies = false;
  for (const ModelShard& each : shards) {
    if (std::ranges::count(each.copied_along, axis) == 0) continue;
    has_copies = true;
    if (const at::Tensor& gradient = each.shard.parameter.grad(); gradient.defined())
      copies[0].locals.push_back(gradient);
  }
  if (!has_copies) return;
  const Label label("compare the gradients that count as copies");
  const at::Tensor norms = axis.group.all_gather(gradient_norm(copies, 2, norm.device(), collectives));
  const at::Tensor allowed = norms.max().mul(of_own_norm).add(norm, of_whole_norm);
  const at::Tensor differ = norms.max().sub(norms.min()).gt(allowed).to(c10::kInt).view({1});
  at::_assert_async(
      mesh.world().all_reduce(differ).eq(0),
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
  Collectives collectives(device);
  const std::vector<SpreadGradients> sets = by_cutting_groups(shards);
  const at::Tensor norm = gradient_norm(sets, norm_type, device, collectives);
  for (const MeshAxis& axis : mesh.axes()) check_copies(shards, mesh, axis, norm, collectives);
  at::Tensor factor = norm.add(against_zero).reciprocal_().mul_(max_norm).clamp_max_(1);
  // On the CPU, looking costs nothing and may save a pass over all gradients.
  if (factor.is_cpu() && factor.item<double>() == 1) return norm;
  for (const SpreadGradients& set : sets) {
    for (const at::Tensor& gradient : set.locals) {
      factor = factor.to(gradient.device());
      gradient.mul_(factor);
    }
  }
  return norm;
}

}  // namespace shoal::fsdp
