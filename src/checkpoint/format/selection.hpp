#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "checkpoint/format/tensor.hpp"

/// The elements of a tensor that a rank holds, when they need not be consecutive.
namespace shoal::checkpoint {

/// Some elements of a tensor. They are a plain range, unless there is a region. Then that tells them, and the range is
/// {0, their number}.
struct Subset {
  Range range;
  Region region;

  auto operator<=>(const Subset&) const = default;
  auto fields() { return std::tie(range, region); }
};

/// Whether the region has runs for each dimension, which are not empty, lie inside it, and rise with gaps between them.
bool fits(const Region& region, const Shape& shape);
/// A plain range where the region is empty or whole rows that follow each other. Otherwise the region must fit.
Subset subset_of(const Region& region, const Shape& shape);
/// Whether every element lies in exactly one of the subsets. Those with regions must cut each dimension in the same
/// places.
bool tiles(const std::vector<Subset>& subsets, const Shape& shape);

/// Converts between an element's *index* in the whole tensor and its *position* in a subset. Both are row-major.
class Selection {
 public:
  Selection(const Shape& shape, Subset subset);

  /// From the first element to the last.
  Range span() const;
  /// The positions of the elements among `indices`.
  Range positions_in(Range indices) const;
  /// Calls `visit` for each run of consecutive elements among `positions`, with their indices and the first position.
  void for_each_run(Range positions, const std::function<void(Range, std::int64_t)>& visit) const;
  /// Turns a sink for the subset into one for the bytes of the whole tensor from element `first` on.
  Sink sieve(std::int64_t first, std::int64_t width, Sink sink) const;

 private:
  std::int64_t count_before(std::int64_t index) const;
  /// The run that starts at `position`.
  Range run_from(std::int64_t position) const;

  Shape shape_;
  Region region_;
  /// For each dimension, the number of indices that the region has.
  Shape lengths_;
  std::int64_t count_;
};

/// Whether two subsets of one tensor are known to have no element in common, although their spans may overlap.
bool are_apart(const Region& a, const Region& b);

}  // namespace shoal::checkpoint
