#include "fsdp/model/unused_parts.hpp"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstdint>
#include <map>

#include "fsdp/runtime/collectives.hpp"
#include "fsdp/runtime/tensors.hpp"

namespace shoal::fsdp {

UnusedParts::UnusedParts(std::span<const std::shared_ptr<ScheduledUnit>> units) {
  for (const auto& unit : units) {
    const std::vector<Piece>& pieces = unit->store.layout().pieces;
    for (std::size_t piece = 0; piece < pieces.size(); ++piece) {
      const std::optional<OuterSpec>& outer = unit->parameters[pieces[piece].parameters.front()].description().outer;
      if (!outer) continue;
      for (const std::size_t index : outer->axes) {
        const Group& group = outer->spec.mesh().axes()[index].group;
        if (group.size() == 1) continue;
        auto axis = std::ranges::find(axes_, group.backend(), [](const Axis& each) { return each.group.backend(); });
        if (axis == axes_.end()) axis = axes_.insert(axis, {group});
        axis->parts.push_back({unit.get(), piece});
      }
    }
  }
}

void UnusedParts::note_stepped(const std::vector<at::Tensor>& shards) {
  for (const at::Tensor& shard : shards) stepped_.insert(shard.unsafeGetTensorImpl());
}

void UnusedParts::give_zeros() const {
  for (const auto& [group, parts] : axes_) {
    std::vector<Part> reduced;
    std::ranges::copy_if(parts, std::back_inserter(reduced), [](Part part) { return part.unit->syncs_gradients(); });
    if (!reduced.empty()) give_zeros(group, reduced);
  }
}

void UnusedParts::give_zeros(const Group& group, const std::vector<Part>& reduced) const {
  const PlainOps plain;
  std::map<ScheduledUnit*, CurrentShards> current;
  const at::Tensor own = at::empty({std::ssize(reduced)}, at::TensorOptions(c10::kByte));
  std::vector<std::size_t> unused;
  for (std::size_t index = 0; index < reduced.size(); ++index) {
    const auto [unit, piece] = reduced[index];
    current.try_emplace(unit, *unit);
    const at::Tensor& shard = unit->store.shards()[piece].parameter;
    const bool is_used = shard.grad().defined() || stepped_.contains(shard.unsafeGetTensorImpl());
    own.mutable_data_ptr<std::uint8_t>()[index] = is_used ? 1 : 0;
    if (!is_used && shard.requires_grad()) unused.push_back(index);
  }
  const c10::Device device = reduced.front().unit->device;
  const at::Tensor flags = own.to(device, c10::kByte, /*non_blocking=*/true);
  Collectives collectives(device);
  collectives.wait(
      collectives.all_reduce(group, "find the parameters that only some ranks used", flags, c10d::ReduceOp::MAX));
  // Reading the answer would stall a device.
  if (unused.empty()) return;
  const at::Tensor used = flags.cpu();
  for (const std::size_t index : unused) {
    const auto [unit, piece] = reduced[index];
    if (used.const_data_ptr<std::uint8_t>()[index] != 0) unit->gradients.publish_zeros(piece);
  }
}

}  // namespace shoal::fsdp
