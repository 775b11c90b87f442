#include "fsdp/weights/written_weights.hpp"

#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include "fsdp/runtime/tensors.hpp"
#include "fsdp/unit/unit_state.hpp"

namespace shoal::fsdp {

std::vector<at::Tensor> snapshot_weights(const UnitState& unit) {
  std::vector<at::Tensor> copies;
  copies.reserve(unit.parameters.size());
  for (const WholeParameter& whole : unit.parameters) copies.push_back(whole.values().clone());
  return copies;
}

void merge_written_weights(UnitState& unit, std::span<const at::Tensor> before, Collectives& collectives) {
  for (std::size_t parameter = 0; parameter < before.size(); ++parameter) {
    // This handle has its own version counter, so the merge does not invalidate what autograd saved.
    const at::Tensor weight = elements(unit.parameters[parameter].values(), 0, before[parameter].numel());
    if (!weight.is_floating_point() || weight.numel() == 0) continue;
    const c10::ScalarType wide = c10::promoteTypes(weight.scalar_type(), c10::kFloat);
    const at::Tensor changed = weight.ne(before[parameter].view({-1}));
    const at::Tensor sums = at::stack({at::where(changed, weight.to(wide), 0), changed.to(wide)});
    collectives.all_reduce(unit.mesh, unit.label("merge the writes to"), sums, c10d::ReduceOp::SUM);
    const at::Tensor written = sums[1].gt(0);
    const at::Tensor mean = sums[0].div(sums[1]);
    weight.copy_(at::where(written, mean, weight));

    const at::Tensor owned = unit.store.owned(parameter);
    const auto mine = [&](const at::Tensor& whole) { return unit.store.own_part(parameter, whole).to(owned.device()); };
    owned.copy_(at::where(mine(written), mine(mean), owned));
    unit.parameters[parameter].take_written();
  }
  unit.store.update_shards();
}

}  // namespace shoal::fsdp
