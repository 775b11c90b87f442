#include "fsdp/unit/interleaving.hpp"

#include <ATen/ops/empty.h>

#include "fsdp/runtime/tensors.hpp"

namespace shoal::fsdp {
namespace {

at::Tensor rows_of(const Layout& layout, std::size_t piece, int rank, const at::Tensor& whole) {
  const Piece& cut = layout.pieces[piece];
  const Range rows = owned_rows(cut.shape[cut.dim], layout.ranks, rank);
  return carve(whole, 0, cut.shape, whole.scalar_type()).narrow(cut.dim, rows.first, rows.count);
}

at::Tensor stored_shard(const Layout& layout, std::size_t piece, int rank, const at::Tensor& blocks) {
  const std::int64_t first = layout.owned(layout.pieces[piece].parameters.front(), rank).first;
  return carve(blocks, bytes_of(first, blocks.scalar_type()), layout.shard_shape(piece, rank), blocks.scalar_type());
}

}  // namespace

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
