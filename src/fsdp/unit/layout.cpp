#include "fsdp/unit/layout.hpp"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <utility>

namespace shoal::fsdp {
namespace {

std::int64_t product(std::span<const std::int64_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), std::int64_t{1}, std::multiplies<>());
}

void cut_into_blocks(Layout& layout) {
  for (Piece& piece : layout.pieces) {
    piece.block = product(layout.shard_shape(&piece - layout.pieces.data(), 0));
    Segment& segment = layout.segments[piece.segment];
    piece.whole_offset = segment.whole_numel;
    piece.share_offset = segment.share_numel;
    segment.whole_numel += round_up(piece.block * layout.ranks, kAlignment);
    segment.share_numel += round_up(piece.block, kAlignment);
  }
}

}  // namespace

std::int64_t round_up(std::int64_t value, std::int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

Range Layout::owned(std::size_t parameter, int rank) const {
  const Location& location = locations[parameter];
  const Piece& piece = pieces[location.piece];
  if (piece.copied()) return {0, location.numel};
  const auto boundary = [&](int block) {
    return std::clamp<std::int64_t>(block * piece.block - location.offset, 0, location.numel);
  };
  return {boundary(rank), boundary(rank + 1) - boundary(rank)};
}

std::int64_t Layout::offset_in_block(std::size_t parameter, int rank) const {
  if (owned(parameter, rank).count == 0) return 0;
  const Location& location = locations[parameter];
  return std::max<std::int64_t>(location.offset - rank * pieces[location.piece].block, 0);
}

std::vector<std::int64_t> Layout::shard_shape(std::size_t piece, int rank) const {
  std::vector<std::int64_t> shape = pieces[piece].shape;
  const std::int64_t dim = pieces[piece].dim;
  if (!shape.empty()) shape[dim] = owned_rows(shape[dim], ranks, rank).count;
  return shape;
}

bool Layout::is_dense(std::size_t piece) const {
  std::int64_t filled = 0;
  for (const std::size_t parameter : pieces[piece].parameters) filled += locations[parameter].numel;
  return pieces[piece].copied() || filled == pieces[piece].block * ranks;
}

bool Layout::any_interleaved() const { return std::ranges::any_of(segments, &Segment::interleaved); }

void Layout::drop_values() {
  for (Segment& segment : segments) segment.whole_numel = segment.share_numel = 0;
  for (Piece& piece : pieces) piece.whole_offset = piece.share_offset = 0;
}

Layout make_layout(std::span<const ParameterSpec> parameters, int ranks, bool flat) {
  Layout layout{.ranks = ranks};
  std::map<std::pair<int, bool>, std::size_t> segment_of_kind;
  for (const ParameterSpec& parameter : parameters) {
    const std::int64_t dim = flat ? 0 : parameter.dim;
    const bool interleaved = ranks > 1 && product(std::span(parameter.shape).first(dim)) > 1;
    const auto [entry, is_new] = segment_of_kind.try_emplace({parameter.kind, interleaved}, layout.segments.size());
    if (is_new) layout.segments.push_back({.interleaved = interleaved});
    Segment& segment = layout.segments[entry->second];
    if (is_new || !flat) {
      segment.pieces.push_back(layout.pieces.size());
      layout.pieces.push_back({.segment = entry->second, .dim = dim});
    }
    Piece& piece = layout.pieces[segment.pieces.back()];
    const Location location{segment.pieces.back(), round_up(piece.numel, kAlignment), product(parameter.shape)};
    piece.parameters.push_back(layout.locations.size());
    piece.numel = location.offset + location.numel;
    piece.shape = flat ? std::vector{piece.numel} : parameter.shape;
    layout.locations.push_back(location);
  }
  cut_into_blocks(layout);
  return layout;
}

}  // namespace shoal::fsdp
