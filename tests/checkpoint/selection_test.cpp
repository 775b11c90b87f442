#include "checkpoint/format/selection.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

namespace shoal::checkpoint {
namespace {

using Indices = std::vector<std::int64_t>;

/// Gives each index of each dimension to one of a few owners, and returns every combination of them that has elements.
std::vector<Region> cut_at_random(const Shape& shape, std::mt19937& random) {
  std::vector<Region> regions(1);
  for (const std::int64_t size : shape) {
    std::vector<std::vector<Range>> owned(1 + random() % 3);
    for (std::int64_t index = 0; index < size; ++index) {
      std::vector<Range>& runs = owned[random() % owned.size()];
      ++(!runs.empty() && runs.back().end() == index ? runs.back() : runs.emplace_back(Range{index, 0})).count;
    }
    std::erase(owned, std::vector<Range>());
    for (const Region& earlier : std::exchange(regions, {})) {
      for (const std::vector<Range>& runs : owned) regions.emplace_back(earlier).push_back(runs);
    }
  }
  return regions;
}

Indices elements_by_scalar_code(const Shape& shape, const Region& region) {
  Indices found{0};
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    for (const std::int64_t outer : std::exchange(found, {})) {
      for (const Range& run : region[dim]) {
        for (std::int64_t index = run.first; index < run.end(); ++index) found.push_back(outer * shape[dim] + index);
      }
    }
  }
  return found;
}

void expect_to_agree(const Selection& selection, const Indices& expected, std::int64_t total) {
  EXPECT_EQ(selection.span(), (Range{expected.front(), expected.back() + 1 - expected.front()}));
  for (std::int64_t index = 0; index <= total; ++index) {
    ASSERT_EQ(selection.positions_in({0, index}).count, std::ranges::lower_bound(expected, index) - expected.begin());
  }
  const std::int64_t skipped = std::ssize(expected) / 3;
  Indices visited(expected.begin(), expected.begin() + skipped);
  selection.for_each_run({skipped, std::ssize(expected) - skipped}, [&](Range run, std::int64_t position) {
    EXPECT_EQ(position, std::ssize(visited));
    for (std::int64_t index = run.first; index < run.end(); ++index) visited.push_back(index);
  });
  EXPECT_EQ(visited, expected);
}

TEST(Selection, RandomRegionsAgreeWithScalarCodeAndTileOnlyAllTogether) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Shape shape(1 + random() % 4);
    for (std::int64_t& size : shape) size = 1 + static_cast<std::int64_t>(random() % 5);
    std::vector<Subset> subsets;
    for (const Region& region : cut_at_random(shape, random)) {
      ASSERT_TRUE(fits(region, shape));
      subsets.push_back(subset_of(region, shape));
      expect_to_agree({shape, subsets.back()}, elements_by_scalar_code(shape, region),
                      TensorType{"U8", shape}.elements());
    }
    EXPECT_TRUE(tiles(subsets, shape));
    subsets.push_back(subsets[random() % subsets.size()]);
    EXPECT_FALSE(tiles(subsets, shape));
    subsets.resize(subsets.size() - 2);
    EXPECT_FALSE(tiles(subsets, shape));
  }
}

TEST(Selection, RegionsThatOverlapOrLeaveTheTensorAreRefused) {
  const Shape shape{2, 4};
  const auto columns = [&](std::int64_t first, std::int64_t count) {
    return subset_of({{{0, 2}}, {{first, count}}}, shape);
  };
  EXPECT_TRUE(tiles({columns(0, 1), columns(1, 3)}, shape));
  EXPECT_FALSE(tiles({columns(0, 2), columns(1, 2)}, shape));
  EXPECT_FALSE(tiles({columns(0, 2), {{2, 4}}}, shape));
  EXPECT_FALSE(fits({{{0, 2}}, {{3, 2}}}, shape));
  EXPECT_FALSE(fits({{{0, 2}}, {{2, 1}, {0, 1}}}, shape));
  EXPECT_FALSE(fits({{{0, 2}}}, shape));
}

}  // namespace
}  // namespace shoal::checkpoint
