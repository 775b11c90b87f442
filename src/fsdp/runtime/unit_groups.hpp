#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>

#include "shoal/backend/group.hpp"

namespace shoal::fsdp {

/// The groups of one unit. An absent group stands for this rank alone.
struct UnitGroups {
  /// The ranks that hold one copy of the unit between them.
  std::optional<Group> shard;
  /// The ranks that hold the same shard.
  std::optional<Group> replicas;
  /// The part of `shard` over which weights are resharded after forward.
  std::optional<Group> reshard;
  /// A second group of the ranks of `shard`, for reduce-scatters that should not wait for gathers.
  std::optional<Group> scatter;
  /// The number of ranks that see different data, by which sums of gradients are divided, if it is not that of the
  /// ranks above. An expert also sees the tokens of ranks that hold other experts.
  std::optional<int> data_ranks;

  const Group& scatter_group() const { return scatter ? *scatter : *shard; }
  int shard_rank() const { return shard ? shard->rank() : 0; }
  int shard_size() const { return shard ? shard->size() : 1; }
  int data_size() const { return data_ranks.value_or(shard_size() * replica_count()); }
  int replica_rank() const { return replicas ? replicas->rank() : 0; }
  int replica_count() const { return replicas ? replicas->size() : 1; }
};

inline bool same_groups(const UnitGroups& a, const UnitGroups& b) {
  const auto backend = [](const std::optional<Group>& group) { return group ? group->backend().get() : nullptr; };
  return backend(a.shard) == backend(b.shard) && backend(a.replicas) == backend(b.replicas);
}

/// Replaces `tensor`, in place, with its maximum over the mesh, whose groups work on `device`.
void maximum_over(const UnitGroups& mesh, c10::Device device, const std::string& label, const at::Tensor& tensor);

/// Whether weights that are resharded over `reshard_size` of `shard_size` ranks need UnitGroups::reshard. Over one rank
/// they are kept whole, and over all of them they are released.
inline bool needs_reshard_group(int reshard_size, int shard_size) {
  return 1 < reshard_size && reshard_size < shard_size;
}

}  // namespace shoal::fsdp
