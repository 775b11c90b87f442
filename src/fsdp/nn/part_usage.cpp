#include "fsdp/nn/part_usage.hpp"

#include <algorithm>

#include "fsdp/gradients/unused_parts.hpp"
#include "fsdp/runtime/tensors.hpp"

namespace shoal::fsdp {

PartUsage::PartUsage(std::span<const ModelShard> shards, const Mesh& mesh, c10::Device device) : device_(device) {
  for (const MeshAxis& axis : mesh.axes()) {
    std::vector<Member> parts;
    for (const ModelShard& each : shards) {
      if (std::ranges::count(each.cut_along, axis) > 0)
        parts.push_back({each.shard.parameter, each.controls, each.has_replicas});
    }
    if (!parts.empty()) axes_.push_back({axis.group, std::move(parts)});
  }
}

void PartUsage::note_stepped(const std::vector<at::Tensor>& shards) {
  for (const at::Tensor& shard : shards) stepped_.insert(shard.unsafeGetTensorImpl());
}

void PartUsage::backward_ends() {
  const PlainOps plain;
  for (const auto& [group, parts] : axes_) {
    std::vector<at::Tensor> reduced;
    std::vector<PartUse> uses;
    for (const auto& [shard, controls, has_replicas] : parts) {
      if (!controls->requires_gradient_sync || (!controls->requires_all_reduce && has_replicas)) continue;
      const bool is_used = shard.grad().defined() || stepped_.contains(shard.unsafeGetTensorImpl());
      reduced.push_back(shard);
      uses.push_back(is_used ? PartUse::Used : shard.requires_grad() ? PartUse::Unused : PartUse::Frozen);
    }
    if (uses.empty()) continue;
    for (const std::size_t index : find_parts_used_elsewhere(group, device_, uses)) {
      const at::Tensor& shard = reduced[index];
      shard.mutable_grad() = shard.new_zeros(shard.sizes(), shard.grad_dtype().value_or(shard.scalar_type()));
    }
  }
}

}  // namespace shoal::fsdp
