#include "shoal/fsdp/placement.hpp"

#include <algorithm>
#include <ostream>
#include <stdexcept>
#include <string>
#include <vector>

namespace shoal {
namespace {

/// What one axis does to one dimension, on one rank.
struct Cut {
  int ranks = 1;
  int rank = 0;
  int stripes = 1;
  std::int64_t block = 1;
};

/// Appends the indices that stand at `positions` among those of `runs`.
void append_selection(std::vector<Range>& selected, const std::vector<Range>& runs, Range positions) {
  std::int64_t before = 0;
  for (const Range& run : runs) {
    const std::int64_t from = std::max(positions.first, before);
    const std::int64_t count = std::min(positions.end(), before + run.count) - from;
    const std::int64_t first = run.first + from - before;
    before += run.count;
    if (count <= 0) continue;
    if (!selected.empty() && selected.back().end() == first) {
      selected.back().count += count;
    } else {
      selected.push_back({first, count});
    }
  }
}

std::vector<Range> cut_runs(const std::vector<Range>& runs, const Cut& cut) {
  const std::int64_t length = shape_of({runs}).front();
  std::vector<Range> kept;
  for (int index = 0; index < cut.stripes; ++index) {
    const Range stripe = owned_rows(length, cut.stripes, index);
    const Range rows = owned_rows(stripe.count, cut.ranks, cut.rank, cut.block);
    append_selection(kept, runs, {stripe.first + rows.first, rows.count});
  }
  return kept;
}

/// Adds a cut that the mesh lists before all of `order`, at the place where it is made. See Placement::strided_shard.
void insert_cut(std::vector<Cut>& order, Cut cut) {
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

/// Steps through the coordinates that differ only along `axes`. Returns false after the last.
bool advance_along(std::span<const std::size_t> axes, std::span<const int> mesh_shape, std::span<int> coordinate) {
  for (const std::size_t axis : axes) {
    if (++coordinate[axis] < mesh_shape[axis]) return true;
    coordinate[axis] = 0;
  }
  return false;
}

}  // namespace

Placement Placement::strided_shard(std::int64_t dim, int split_factor) {
  if (split_factor < 1) {
    throw std::invalid_argument("split_factor must be positive, not " + std::to_string(split_factor) + ".");
  }
  Placement placement(Kind::Shard);
  placement.dim_ = dim;
  placement.split_factor_ = split_factor;
  return placement;
}

Placement Placement::in_blocks_of(std::int64_t rows) const {
  if (!is_shard() || rows < 1)
    throw std::invalid_argument("in_blocks_of takes a shard, and a positive number of rows.");
  Placement placement = *this;
  placement.block_ = rows;
  return placement;
}

Placement Placement::normalized(std::int64_t dims) const {
  if (!is_shard()) return *this;
  if (dim_ < -dims || dim_ >= dims) {
    throw std::invalid_argument("A tensor of " + std::to_string(dims) + " dimensions cannot be cut on dimension " +
                                std::to_string(dim_) + ".");
  }
  Placement placement = *this;
  placement.dim_ = (dim_ + dims) % dims;
  return placement;
}

std::ostream& operator<<(std::ostream& stream, const Placement& placement) {
  if (!placement.is_shard()) return stream << (placement.is_partial() ? "Partial()" : "Replicate()");
  stream << (placement.split_factor() > 1 ? "StridedShard(" : "Shard(") << placement.dim();
  if (placement.split_factor() > 1) stream << ", split_factor=" << placement.split_factor();
  if (placement.block() > 1) stream << ", block=" << placement.block();
  return stream << ')';
}

Region region_of(std::span<const std::int64_t> shape, std::span<const Placement> placements,
                 std::span<const int> mesh_shape, std::span<const int> coordinate) {
  if (placements.size() != mesh_shape.size() || coordinate.size() != mesh_shape.size()) {
    throw std::invalid_argument("A mesh of " + std::to_string(mesh_shape.size()) +
                                " axes needs a placement and a coordinate for each.");
  }
  std::vector<std::vector<Cut>> cuts(shape.size());
  for (std::size_t axis = placements.size(); axis-- > 0;) {
    if (coordinate[axis] < 0 || coordinate[axis] >= mesh_shape[axis]) {
      throw std::invalid_argument("An axis of " + std::to_string(mesh_shape[axis]) + " ranks has no rank " +
                                  std::to_string(coordinate[axis]) + ".");
    }
    const Placement placement = placements[axis].normalized(std::ssize(shape));
    if (!placement.is_shard()) continue;
    insert_cut(cuts[placement.dim()],
               {mesh_shape[axis], coordinate[axis], placement.split_factor(), placement.block()});
  }
  Region region;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] < 0) throw std::invalid_argument("A tensor's sizes must not be negative.");
    std::vector<Range>& runs = region.emplace_back(shape[dim] > 0 ? 1 : 0, Range{0, shape[dim]});
    for (const Cut& cut : cuts[dim]) runs = cut_runs(runs, cut);
  }
  return region;
}

std::optional<Placement> shard_last(std::span<const std::int64_t> shape, std::span<const Placement> placements,
                                    std::span<const int> mesh_shape, std::size_t axis, std::int64_t dim) {
  if (placements.size() != mesh_shape.size() || axis >= mesh_shape.size()) {
    throw std::invalid_argument("shard_last needs one of the mesh's axes, and a placement for each.");
  }
  dim = Placement::shard(dim).normalized(std::ssize(shape)).dim();
  std::vector<Placement> without(placements.begin(), placements.end());
  without[axis] = Placement::replicate();
  std::vector<std::size_t> cutting{axis};
  int later_parts = 1;
  bool has_stripes = false;
  for (std::size_t other = 0; other < without.size(); ++other) {
    if (!without[other].is_shard() || without[other].normalized(std::ssize(shape)).dim() != dim) continue;
    cutting.push_back(other);
    later_parts *= other > axis ? mesh_shape[other] : 1;
    has_stripes = has_stripes || without[other].split_factor() > 1;
  }
  std::vector<Placement> with = without;
  with[axis] = Placement::strided_shard(dim, later_parts);
  if (!has_stripes) return with[axis];

  std::vector<int> coordinate(mesh_shape.size());
  do {
    const std::vector<Range> left = region_of(shape, without, mesh_shape, coordinate)[dim];
    if (cut_runs(left, {mesh_shape[axis], coordinate[axis]}) != region_of(shape, with, mesh_shape, coordinate)[dim]) {
      return std::nullopt;
    }
  } while (advance_along(cutting, mesh_shape, coordinate));
  return with[axis];
}

}  // namespace shoal
