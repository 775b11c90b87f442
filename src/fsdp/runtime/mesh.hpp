#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "shoal/backend/group.hpp"

namespace shoal::fsdp {

/// The groups of one unit. An absent group stands for this rank alone.
struct Mesh {
  /// The ranks that hold one copy of the unit between them.
  std::optional<Group> shard;
  /// The ranks that hold the same shard.
  std::optional<Group> replicas;
  /// The part of `shard` over which weights are resharded after forward.
  std::optional<Group> reshard;

  int shard_rank() const { return shard ? shard->rank() : 0; }
  int shard_size() const { return shard ? shard->size() : 1; }
  int replica_rank() const { return replicas ? replicas->rank() : 0; }
  int replica_count() const { return replicas ? replicas->size() : 1; }
};

/// Gives every rank of the mesh the first rank's `tensor`, in place, whatever its dtype and strides.
void broadcast_from_first(const Mesh& mesh, const at::Tensor& tensor);

}  // namespace shoal::fsdp
