#include "fsdp/gradients/gradient_norm.hpp"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <vector>

#include "fsdp/unit/unit_state.hpp"

namespace shoal::fsdp {
namespace {

at::Tensor local_norm(std::span<const at::Tensor> tensors, double norm_type, c10::Device device) {
  std::vector<at::Tensor> norms{at::zeros({}, at::TensorOptions(device).dtype(c10::kDouble))};
  for (const at::Tensor& tensor : tensors) {
    if (tensor.numel() == 0) continue;
    const c10::ScalarType wide = c10::promoteTypes(tensor.scalar_type(), c10::kFloat);
    norms.push_back(at::linalg_vector_norm(tensor.to_dense(), norm_type, std::nullopt, false, wide).to(device));
  }
  return at::linalg_vector_norm(at::stack(norms), norm_type).view({1});
}

}  // namespace

at::Tensor gradient_norm(std::span<const SpreadGradients> sets, double norm_type, c10::Device device,
                         Collectives& collectives) {
  if (!(norm_type > 0)) throw std::invalid_argument(c10::str("The norm's type must be positive, not ", norm_type, "."));
  // A norm of norms is the norm of the whole. Gathering them, unlike a maximum, keeps NaN on every backend.
  std::vector<at::Tensor> norms;
  for (const auto& [groups, locals] : sets) {
    norms.push_back(local_norm(locals, norm_type, device));
    for (const Group& group : groups) {
      const at::Tensor all = at::empty({group.size() * norms.back().numel()}, norms.back().options());
      collectives.wait(collectives.all_gather(group, "find the norm of the gradients", {all}, {norms.back()}));
      norms.back() = all;
    }
  }
  return at::linalg_vector_norm(at::cat(norms), norm_type);
}

at::Tensor gradient_norm(std::span<UnitState* const> units, std::span<const at::Tensor> others, double norm_type,
                         Collectives& collectives) {
  std::vector<SpreadGradients> sets{{{}, {others.begin(), others.end()}}};
  for (UnitState* unit : units) {
    const std::optional<Group>& group = unit->mesh.shard;
    auto set = std::ranges::find_if(sets, [&](const SpreadGradients& candidate) {
      return candidate.groups.empty() ? !group : group && candidate.groups[0].backend() == group->backend();
    });
    if (set == sets.end() && group) set = sets.insert(set, {{*group}});
    std::vector<Shard>& shards = unit->store.shards();
    unit->adapter->refresh(shards);
    for (std::size_t piece = 0; piece < shards.size(); ++piece) {
      const at::Tensor& gradient = shards[piece].parameter.grad();
      const bool counted_elsewhere = unit->store.layout().pieces[piece].copied() && unit->mesh.shard_rank() != 0;
      if (!gradient.defined() || counted_elsewhere) continue;
      set->locals.push_back(unit->adapter->unwrap_gradient(piece, gradient));
    }
    unit->adapter->rest(shards);
  }
  return gradient_norm(sets, norm_type, units.front()->device, collectives);
}

}  // namespace shoal::fsdp
