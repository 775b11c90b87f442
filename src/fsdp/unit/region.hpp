#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <vector>

#include "fsdp/unit/layout.hpp"

// The part of a tensor that a rank holds, when the dimensions of a mesh cut it one after another as DTensor's do.
namespace shoal::fsdp {

/// What one dimension of a mesh does to a tensor.
struct Cut {
  /// The tensor's dimension.
  std::int64_t dim = 0;
  int ranks = 1;
  int rank = 0;
  /// Above 1, the dimension is first divided into this many stripes, and the rank gets its rows of each.
  int stripes = 1;
};

/// For each of a tensor's dimensions, runs of indices in rising order. The region is all their combinations.
using Region = std::vector<std::vector<ElementRange>>;

Region region_of(std::span<const std::int64_t> shape, std::span<const Cut> cuts);
std::vector<std::int64_t> shape_of(const Region& region);

/// `local` has the region's shape. Either tensor may have any strides, dtype and device.
void copy_from_region(const at::Tensor& local, const at::Tensor& whole, const Region& region);
void copy_into_region(const at::Tensor& whole, const Region& region, const at::Tensor& local);

/// The shards of an interleaved piece, one after another, which is how its segment holds them.
at::Tensor line_up_shards(const Layout& layout, std::size_t piece, const at::Tensor& whole);
/// Copies `rank`'s shard, with which the contiguous `block` starts, to its place in the parameter at `whole`'s start.
void place_shard(const Layout& layout, std::size_t piece, int rank, const at::Tensor& block, const at::Tensor& whole);
/// The same for all of `blocks`.
void place_shards(const Layout& layout, std::size_t piece, const at::Tensor& blocks, const at::Tensor& whole);

}  // namespace shoal::fsdp
