#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>

#include "fsdp/unit/layout.hpp"

// Parameters that are cut on a later dimension than the first, so that their shards alternate in them.
namespace shoal::fsdp {

/// The shards of an interleaved piece, one after another, which is how its segment holds them.
at::Tensor line_up_shards(const Layout& layout, std::size_t piece, const at::Tensor& whole);
/// Copies `rank`'s shard, with which the contiguous `block` starts, to its place in the parameter at `whole`'s start.
void place_shard(const Layout& layout, std::size_t piece, int rank, const at::Tensor& block, const at::Tensor& whole);
/// The same for all of `blocks`.
void place_shards(const Layout& layout, std::size_t piece, const at::Tensor& blocks, const at::Tensor& whole);

}  // namespace shoal::fsdp
