#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <optional>
#include <span>

#include "shoal/fsdp/region.hpp"

// How the axes of a mesh divide a tensor. All of this is arithmetic: it needs no torch and no other rank. Arguments
// that make no sense throw std::invalid_argument.
namespace shoal {

/// What one axis of a mesh does to a tensor. The names and the meanings are DTensor's.
class Placement {
 public:
  /// Every rank along the axis has the same values.
  static Placement replicate() { return Placement(Kind::Replicate); }
  /// Every rank has a term of the tensor's shape, and the tensor is their sum.
  static Placement partial() { return Placement(Kind::Partial); }
  /// The ranks divide dimension `dim`, as owned_rows says. A negative `dim` counts from the last.
  static Placement shard(std::int64_t dim) { return strided_shard(dim, 1); }
  /// The dimension is first divided into `split_factor` stripes, and a rank gets its rows of each: its heads of the
  /// queries, the keys and the values of a fused projection, for example.
  ///
  /// As in DTensor, stripes have a second meaning. If the next axes that cut the same dimension have `split_factor`
  /// ranks between them, this axis cuts after those. The two meanings agree where sizes divide.
  static Placement strided_shard(std::int64_t dim, int split_factor);
  /// The same shard, cut only at multiples of `rows`. That keeps attention heads whole where their number does not
  /// divide among the ranks. DTensor has no such placement.
  Placement in_blocks_of(std::int64_t rows) const;

  bool is_replicate() const { return kind_ == Kind::Replicate; }
  bool is_partial() const { return kind_ == Kind::Partial; }
  /// Strided or not.
  bool is_shard() const { return kind_ == Kind::Shard; }
  std::int64_t dim() const { return dim_; }
  int split_factor() const { return split_factor_; }
  std::int64_t block() const { return block_; }
  /// The same, with a `dim` that is not negative, for a tensor of `dims` dimensions. Throws if it has no such one.
  Placement normalized(std::int64_t dims) const;

  bool operator==(const Placement&) const = default;

 private:
  enum class Kind : std::uint8_t { Replicate, Partial, Shard };
  explicit Placement(Kind kind) : kind_(kind) {}

  Kind kind_;
  std::int64_t dim_ = 0;
  int split_factor_ = 1;
  std::int64_t block_ = 1;
};

/// Such as "Shard(1)".
std::ostream& operator<<(std::ostream& stream, const Placement& placement);

/// The region of a tensor of `shape` that lies at `coordinate` of a mesh. The last three arguments have an entry for
/// each axis. The axes cut in their order, each dividing what the earlier ones left.
Region region_of(std::span<const std::int64_t> shape, std::span<const Placement> placements,
                 std::span<const int> mesh_shape, std::span<const int> coordinate);

/// The placement with which `axis` divides dimension `dim` of what all the other axes leave a rank, wherever it stands
/// among them. Sharding does that to a tensor-parallel weight. The axis' own entry of `placements` is not read.
///
/// Returns nothing if no placement says that, which can happen where other axes cut the same dimension in stripes.
std::optional<Placement> shard_last(std::span<const std::int64_t> shape, std::span<const Placement> placements,
                                    std::span<const int> mesh_shape, std::size_t axis, std::int64_t dim);

}  // namespace shoal
