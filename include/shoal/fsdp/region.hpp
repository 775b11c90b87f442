#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <vector>

// Parts of tensors, by their indices. This header needs neither torch nor a library.
namespace shoal {

/// `count` consecutive indices, which may be none.
struct Range {
  std::int64_t first = 0;
  std::int64_t count = 0;

  std::int64_t end() const { return first + count; }
  auto operator<=>(const Range&) const = default;
};

/// A part of a tensor. For each dimension it lists runs of indices, in rising order and with gaps between them, and it
/// stands for all their combinations. The left half of rows 0, 1 and 4 of a 6 by 8 matrix is
///
///     {{{0, 2}, {4, 1}},  // rows
///      {{0, 4}}}          // columns
///
/// A rank keeps its region as a dense tensor, in this case of 3 by 4.
using Region = std::vector<std::vector<Range>>;

/// The shape of the dense tensor that holds a region.
inline std::vector<std::int64_t> shape_of(const Region& region) {
  std::vector<std::int64_t> shape;
  for (const std::vector<Range>& runs : region) {
    shape.push_back(0);
    for (const Range& run : runs) shape.back() += run.count;
  }
  return shape;
}

/// The rows that `rank` owns when `rows` are divided as torch.chunk and DTensor divide them: every rank gets the same
/// number, rounded up to a multiple of `block`, until none are left. Five rows on four ranks are 2, 2, 1 and 0.
inline Range owned_rows(std::int64_t rows, int ranks, int rank, std::int64_t block = 1) {
  const std::int64_t each = (rows + block * ranks - 1) / (block * ranks) * block;
  const std::int64_t first = std::min(each * rank, rows);
  return {first, std::min(each, rows - first)};
}

}  // namespace shoal
