#include "fsdp/schedule/plan_agreement.hpp"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <utility>

#include "fsdp/runtime/storages.hpp"

namespace shoal::fsdp {

std::vector<std::size_t> find_disagreement(std::span<const std::uint64_t> plan, std::span<const std::size_t> planned,
                                           const UnitTree& units, Collectives& collectives) {
  const auto digest = static_cast<std::int64_t>(digest_of(plan.data(), plan.size_bytes()) >> 1U);
  std::vector<std::pair<const UnitGroups*, bool>> agreements;
  std::vector<std::size_t> differing;
  for (const std::size_t unit : planned) {
    const UnitGroups& mesh = units[unit].mesh;
    auto known = std::ranges::find_if(agreements, [&](const auto& each) { return same_groups(*each.first, mesh); });
    if (known == agreements.end()) {
      const at::Tensor message = at::empty({2}, at::TensorOptions(c10::kLong));
      auto* bounds = message.mutable_data_ptr<std::int64_t>();
      bounds[0] = digest;
      bounds[1] = -digest;
      const at::Tensor on_device = message.to(units[unit].device);
      collectives.all_reduce(mesh, units[unit].label("plan the reduction of"), on_device, c10d::ReduceOp::MAX);
      message.copy_(on_device);
      known = agreements.emplace(known, &mesh, bounds[0] == -bounds[1]);
    }
    if (!known->second) differing.push_back(unit);
  }
  return differing;
}

}  // namespace shoal::fsdp
