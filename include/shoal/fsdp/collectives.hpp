#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "shoal/backend/group.hpp"
#include "shoal/fsdp/placement.hpp"

// Collectives that autograd differentiates, to any order. They block, and never write to their input.
//
// Their backward is a collective too. So the input must require a gradient on all ranks or on none, and every rank's
// loss must depend on the result, even on an empty one.
namespace shoal {

struct RedistributeOptions {
  /// For a replicated result. False says that all ranks go on to do the same with it, so that each gets its whole
  /// gradient. True says that each does a part of the work, so that backward must add up their gradients.
  bool partial_gradient = false;
  /// The whole size of the dimension that `from` cuts. It is needed only if the ranks have unequal parts.
  std::optional<std::int64_t> length;
};

/// Turns this rank's local tensor of a tensor that lies on `group` as `from` says into its local tensor under `to`.
///
///     from       to          forward          backward, and with partial_gradient
///     partial    replicate   all-reduce       nothing        all-reduce
///     partial    shard       reduce-scatter   all-gather
///     shard      replicate   all-gather       a slice        reduce-scatter
///     shard      shard       all-to-all       all-to-all
///     replicate  shard       a slice          all-gather
///     replicate  replicate   nothing          nothing        all-reduce
///
/// It takes no strided shards. Where forward does nothing, the result is `local` or a view of it.
at::Tensor redistribute(const at::Tensor& local, const Group& group, const Placement& from, const Placement& to,
                        const RedistributeOptions& options = {});

/// Sends the first `send_counts[0]` of `rows` to rank 0, the next `send_counts[1]` to rank 1, and so on. Returns the
/// rows that arrive, `receive_counts[r]` from rank r, in the order of the ranks. Backward sends their gradients back.
/// That is how tokens reach their experts.
///
/// Without counts, all ranks get equally many rows, which is a way to exchange the counts themselves.
at::Tensor all_to_all(const at::Tensor& rows, const Group& group, std::vector<std::int64_t> send_counts = {},
                      std::vector<std::int64_t> receive_counts = {});

}  // namespace shoal
