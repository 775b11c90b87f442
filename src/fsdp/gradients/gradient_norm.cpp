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

/// Gradients that the ranks of one group hold between them.
struct SpreadGradients {
  std::optional<Group> group;
  std::vector<at::Tensor> locals;
};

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

at::Tensor gradient_norm(std::span<UnitState* const> units, std::span<const at::Tensor> others, double norm_type,
                         Collectives& collectives) {
  if (!(norm_type > 0)) throw std::invalid_argument(c10::str("The norm's type must be positive, not ", norm_type, "."));
  std::vector<SpreadGradients> sets{{std::nullopt, {others.begin(), others.end()}}};
  for (UnitState* unit : units) {
    const std::optional<Group>& group = unit->mesh.shard;
    auto set = std::ranges::find_if(sets, [&](const SpreadGradients& candidate) {
      return candidate.group && group ? candidate.group->backend() == group->backend() : !candidate.group && !group;
    });
    if (set == sets.end()) set = sets.insert(set, {group});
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

  // A norm of norms is the norm of the whole. Gathering them, unlike a maximum, keeps NaN on every backend.
  std::vector<at::Tensor> norms;
  for (const auto& [group, locals] : sets) {
    norms.push_back(local_norm(locals, norm_type, units.front()->device));
    if (!group) continue;
    const at::Tensor all = at::empty({group->size()}, norms.back().options());
    collectives.wait(collectives.all_gather(*group, "find the norm of the gradients", {all}, {norms.back()}));
    norms.back() = all;
  }
  return at::linalg_vector_norm(at::cat(norms), norm_type);
}

}  // namespace shoal::fsdp
