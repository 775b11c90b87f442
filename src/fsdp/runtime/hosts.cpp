#include "fsdp/runtime/hosts.hpp"

#include <ATen/ops/empty.h>

#include <limits>

#include "fsdp/runtime/collectives.hpp"

namespace shoal::fsdp {
namespace {

/// A copy may take one part in this many of a host's memory.
constexpr std::int64_t kPartsOfMemory = 4;

}  // namespace

Hosts survey_hosts(const UnitGroups& mesh, c10::Device device, const std::string& label) {
  const FastPaths* shard = mesh.shard ? fast_paths(*mesh.shard) : nullptr;
  const FastPaths* replicas = mesh.replicas ? fast_paths(*mesh.replicas) : nullptr;
  if (!device.is_cpu() || (shard == nullptr && replicas == nullptr)) return {};

  const bool shards_apart = shard != nullptr && !shard->on_one_host();
  const at::Tensor message = at::empty({3}, at::TensorOptions(c10::kLong));
  auto* fields = message.mutable_data_ptr<std::int64_t>();
  fields[0] = shards_apart ? 1 : 0;
  fields[1] = shards_apart || (replicas != nullptr && !replicas->on_one_host()) ? 1 : 0;
  fields[2] = shards_apart ? -shard->memory_share() / kPartsOfMemory : -std::numeric_limits<std::int64_t>::max();
  Collectives(device).all_reduce(mesh, label, message, c10d::ReduceOp::MAX);
  return {fields[0] != 0, fields[1] != 0, -fields[2]};
}

}  // namespace shoal::fsdp
