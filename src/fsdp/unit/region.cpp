#include "fsdp/unit/region.hpp"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <iterator>
#include <ranges>

#include "fsdp/runtime/tensors.hpp"

namespace shoal::fsdp {
namespace {

std::int64_t length_of(const std::vector<ElementRange>& runs) {
  std::int64_t length = 0;
  for (const ElementRange& run : runs) length += run.count;
  return length;
}

/// Appends the indices that stand at `positions` among those of `runs`.
void append_selection(std::vector<ElementRange>& selected, const std::vector<ElementRange>& runs,
                      ElementRange positions) {
  std::int64_t before = 0;
  for (const ElementRange& run : runs) {
    const std::int64_t from = std::max(positions.first, before);
    const std::int64_t count = std::min(positions.first + positions.count, before + run.count) - from;
    const std::int64_t first = run.first + from - before;
    before += run.count;
    if (count <= 0) continue;
    if (!selected.empty() && selected.back().first + selected.back().count == first) {
      selected.back().count += count;
    } else {
      selected.push_back({first, count});
    }
  }
}

/// Calls `copy` with each box of the region, as a view of `whole` and as one of `local`.
template <typename Copy>
void for_each_box(const at::Tensor& whole, const at::Tensor& local, const Region& region, std::int64_t dim,
                  const Copy& copy) {
  if (dim == std::ssize(region)) return copy(whole, local);
  std::int64_t position = 0;
  for (const auto& [first, count] : region[dim]) {
    for_each_box(whole.narrow(dim, first, count), local.narrow(dim, position, count), region, dim + 1, copy);
    position += count;
  }
}

at::Tensor rows_of(const Layout& layout, std::size_t piece, int rank, const at::Tensor& whole) {
  const Piece& cut = layout.pieces[piece];
  const ElementRange rows = owned_rows(cut.shape[cut.dim], layout.ranks, rank);
  return carve(whole, 0, cut.shape, whole.scalar_type()).narrow(cut.dim, rows.first, rows.count);
}

at::Tensor stored_shard(const Layout& layout, std::size_t piece, int rank, const at::Tensor& blocks) {
  const std::int64_t first = layout.owned(layout.pieces[piece].parameters.front(), rank).first;
  return carve(blocks, bytes_of(first, blocks.scalar_type()), layout.shard_shape(piece, rank), blocks.scalar_type());
}

/// Stripes also say that a cut was made after later ones: those whose ranks multiply to the number of stripes. Both
/// readings agree where sizes divide, and elsewhere DTensor's collectives take this one.
std::vector<Cut> in_order_of_cutting(std::span<const Cut> cuts, std::int64_t dim) {
  std::vector<Cut> order;
  for (Cut cut : cuts | std::views::reverse) {
    if (cut.dim != dim) continue;
    auto place = order.begin();
    int parts = 1;
    for (; parts < cut.stripes && place != order.end() && place->stripes == 1; ++place) parts *= place->ranks;
    if (parts == cut.stripes) {
      cut.stripes = 1;
    } else {
      place = order.begin();
    }
    order.insert(place, cut);
  }
  return order;
}

}  // namespace

Region region_of(std::span<const std::int64_t> shape, std::span<const Cut> cuts) {
  Region region;
  for (const std::int64_t size : shape) region.emplace_back(size > 0 ? 1 : 0, ElementRange{0, size});
  for (const Cut& cut : cuts) {
    TORCH_CHECK(cut.dim >= 0 && cut.dim < std::ssize(shape) && cut.stripes > 0 && cut.rank >= 0 && cut.rank < cut.ranks,
                "A tensor of shape ", c10::IntArrayRef(shape.data(), shape.size()), " has no such cut.");
  }
  std::vector<Cut> ordered;
  for (std::int64_t dim = 0; dim < std::ssize(shape); ++dim) {
    std::ranges::copy(in_order_of_cutting(cuts, dim), std::back_inserter(ordered));
  }
  for (const Cut& cut : ordered) {
    std::vector<ElementRange> kept;
    for (int index = 0; index < cut.stripes; ++index) {
      const ElementRange stripe = owned_rows(length_of(region[cut.dim]), cut.stripes, index);
      const ElementRange rows = owned_rows(stripe.count, cut.ranks, cut.rank);
      append_selection(kept, region[cut.dim], {stripe.first + rows.first, rows.count});
    }
    region[cut.dim] = std::move(kept);
  }
  return region;
}

std::vector<std::int64_t> shape_of(const Region& region) {
  std::vector<std::int64_t> shape(region.size());
  std::ranges::transform(region, shape.begin(), length_of);
  return shape;
}

void copy_from_region(const at::Tensor& local, const at::Tensor& whole, const Region& region) {
  for_each_box(whole, local, region, 0, [](const at::Tensor& box, const at::Tensor& part) { part.copy_(box); });
}

void copy_into_region(const at::Tensor& whole, const Region& region, const at::Tensor& local) {
  for_each_box(whole, local, region, 0, [](const at::Tensor& box, const at::Tensor& part) { box.copy_(part); });
}

at::Tensor line_up_shards(const Layout& layout, std::size_t piece, const at::Tensor& whole) {
  const at::Tensor dense = whole.contiguous();
  at::Tensor lined_up = at::empty({dense.numel()}, dense.options());
  for (int rank = 0; rank < layout.ranks; ++rank) {
    stored_shard(layout, piece, rank, lined_up).copy_(rows_of(layout, piece, rank, dense));
  }
  return lined_up;
}

void place_shard(const Layout& layout, std::size_t piece, int rank, const at::Tensor& block, const at::Tensor& whole) {
  rows_of(layout, piece, rank, whole).copy_(carve(block, 0, layout.shard_shape(piece, rank), block.scalar_type()));
}

void place_shards(const Layout& layout, std::size_t piece, const at::Tensor& blocks, const at::Tensor& whole) {
  for (int rank = 0; rank < layout.ranks; ++rank) {
    place_shard(layout, piece, rank, stored_shard(layout, piece, rank, blocks), whole);
  }
}

}  // namespace shoal::fsdp
