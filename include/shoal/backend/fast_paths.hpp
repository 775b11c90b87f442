#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include <cstdint>
#include <vector>

namespace shoal {

/// One tensor's share of FastPaths::reduce_shards. All tensors are contiguous and on the CPU.
struct ShardReduction {
  /// This rank's whole contribution. Undefined stands for zeros.
  at::Tensor input;
  /// How many of its elements go to each rank, in rank order.
  std::vector<std::int64_t> counts;
  /// Receives this rank's elements. The outputs of one call have one dtype, which may differ from the inputs'.
  at::Tensor output;
  /// Add to the output instead of overwriting it. Ranks may differ in this.
  bool accumulate = false;
};

/// What the engine can use beyond c10d, found by dynamic_cast on a backend. The engine works without it.
class FastPaths {
 public:
  virtual ~FastPaths() = default;

  /// Whether all ranks can map the same memory. It is the same on all ranks, and needs no communication.
  virtual bool on_one_host() const = 0;

  /// The bytes of memory that fall to the group's ranks on this host. Needs no communication.
  virtual std::int64_t memory_share() const = 0;

  /// A collective that returns a zero-filled byte tensor over the same physical memory on every rank of a host. The
  /// backend's barrier orders accesses to it.
  virtual at::Tensor allocate_shared(std::int64_t bytes) = 0;

  /// Starts an all-gather in place. Each part lies in memory from allocate_shared, and is one equal block for each
  /// rank, which has written its own. Only blocks of other hosts move, once to each host.
  virtual c10::intrusive_ptr<c10d::Work> gather_shared(std::vector<at::Tensor> parts) = 0;

  /// Sums inputs of `dtype` over all ranks, multiplies by `scale` and leaves each rank its elements, as one
  /// collective with no padding and no temporary. Works on any number of hosts. Unless `async`, it runs on this
  /// thread and the work is complete on return. The work holds the tensors until it completes.
  virtual c10::intrusive_ptr<c10d::Work> reduce_shards(std::vector<ShardReduction> shards, at::ScalarType dtype,
                                                       double scale, bool async) = 0;
  /// The same on one host and with no scale, but adds the ranks' inputs to the outputs one after another.
  virtual c10::intrusive_ptr<c10d::Work> add_shards_in_order(std::vector<ShardReduction> shards, at::ScalarType dtype,
                                                             bool async) = 0;
};

}  // namespace shoal
