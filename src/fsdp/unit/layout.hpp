#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "shoal/fsdp/region.hpp"

// Where a unit's elements lie, and which rank owns them. All sizes are in elements.
//
// A segment is flat storage of one dtype. It is a row of pieces, and a piece is one equal block per rank: the unit in
// which the optimizer sees shards and collectives move them. A piece holds one parameter, or in a flat layout many.
//
// A parameter's elements are numbered shard by shard. That is row-major order, unless its segment is interleaved.
namespace shoal::fsdp {

struct ParameterSpec {
  std::vector<std::int64_t> shape;
  /// Parameters of one kind share a segment.
  int kind = 0;
  /// The dimension that is cut. A flat layout has no use for it.
  std::int64_t dim = 0;
};

/// Where a parameter lies.
struct Location {
  std::size_t piece = 0;
  /// In the piece.
  std::int64_t offset = 0;
  std::int64_t numel = 0;
};

struct Piece {
  std::size_t segment = 0;
  std::vector<std::size_t> parameters;
  /// The shape that is cut on dimension `dim`. With no dimension to cut, every rank's block is a copy of the piece.
  std::vector<std::int64_t> shape;
  std::int64_t dim = 0;
  std::int64_t numel = 0;
  /// The last blocks may end in padding, or be nothing else.
  std::int64_t block = 0;
  /// Where the piece starts in the whole segment, and where its block starts in one rank's share of the segment.
  std::int64_t whole_offset = 0;
  std::int64_t share_offset = 0;

  bool copied() const { return shape.empty(); }
};

struct Segment {
  std::vector<std::size_t> pieces;
  std::int64_t whole_numel = 0;
  std::int64_t share_numel = 0;
  /// The ranks' elements alternate in its parameters, so its blocks must be rearranged before they can be used.
  bool interleaved = false;
};

struct Layout {
  int ranks = 1;
  std::vector<Location> locations;
  std::vector<Piece> pieces;
  std::vector<Segment> segments;

  /// The elements of a parameter that `rank` owns.
  Range owned(std::size_t parameter, int rank) const;
  /// Where they start in the rank's block.
  std::int64_t offset_in_block(std::size_t parameter, int rank) const;
  /// The shape of the rank's block without its padding.
  std::vector<std::int64_t> shard_shape(std::size_t piece, int rank) const;
  /// Whether parameters fill every block of the piece.
  bool is_dense(std::size_t piece) const;
  bool is_interleaved(std::size_t piece) const { return segments[pieces[piece].segment].interleaved; }
  bool any_interleaved() const;
  /// Leaves the segments no elements, for a unit that has only gradients.
  void drop_values();
};

/// Pieces and parameters start at multiples of this, which keeps vector loads aligned.
inline constexpr std::int64_t kAlignment = 32;

std::int64_t round_up(std::int64_t value, std::int64_t multiple);

/// Segments, and pieces, are numbered in the order of their first parameters.
Layout make_layout(std::span<const ParameterSpec> parameters, int ranks, bool flat);

}  // namespace shoal::fsdp
