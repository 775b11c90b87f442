#pragma once

#include <algorithm>
#include <optional>
#include <vector>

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
  /// Those that span the unit's ranks between them.
  std::vector<Group> axes() const {
    std::vector<Group> groups;
    if (shard) groups.push_back(*shard);
    if (replicas) groups.push_back(*replicas);
    return groups;
  }
};

inline bool same_groups(const UnitGroups& a, const UnitGroups& b) {
  const auto backend = [](const std::optional<Group>& group) { return group ? group->backend().get() : nullptr; };
  return backend(a.shard) == backend(b.shard) && backend(a.replicas) == backend(b.replicas);
}

/// Adds a group that is not among them yet.
inline void add_group(std::vector<Group>& groups, const Group& group) {
  if (std::ranges::count(groups, group.backend(), &Group::backend) == 0) groups.push_back(group);
}

/// Whether weights that are resharded over `reshard_size` of `shard_size` ranks need UnitGroups::reshard. Over one rank
/// they are kept whole, and over all of them they are released.
inline bool needs_reshard_group(int reshard_size, int shard_size) {
  return 1 < reshard_size && reshard_size < shard_size;
}

}  // namespace shoal::fsdp
