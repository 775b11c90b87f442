// The engine's pure decisions: layout, and the plan of a backward.
#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "fsdp/runtime/joined_transfers.hpp"
#include "fsdp/schedule/timeline.hpp"
#include "fsdp/unit/layout.hpp"

namespace shoal::fsdp {
namespace {

using Shape = std::vector<std::int64_t>;

TEST(Layout, CutsRowsAsDTensorDoes) {
  const std::vector<ParameterSpec> parameters{{{5, 3}}, {{}}};
  const Layout layout = make_layout(parameters, 4, /*flat=*/false);
  const std::vector<Range> ranges{{0, 6}, {6, 6}, {12, 3}, {15, 0}};
  const std::vector<Shape> shapes{{2, 3}, {2, 3}, {1, 3}, {0, 3}};
  for (int rank = 0; rank < 4; ++rank) {
    EXPECT_EQ(layout.owned(0, rank), ranges[rank]);
    EXPECT_EQ(layout.shard_shape(0, rank), shapes[rank]);
    EXPECT_EQ(layout.owned(1, rank), (Range{0, 1}));
  }
}

TEST(Layout, RanksOwnEveryElementOnceAndWhereItLies) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 500; ++trial) {
    const int ranks = 1 + static_cast<int>(random() % 9);
    std::vector<ParameterSpec> parameters(1 + random() % 6);
    for (ParameterSpec& parameter : parameters) {
      parameter = {Shape(1 + random() % 3), static_cast<int>(random() % 2)};
      for (std::int64_t& size : parameter.shape) size = static_cast<std::int64_t>(random() % 12);
    }
    const Layout layout = make_layout(parameters, ranks, /*flat=*/trial % 2 == 0);

    std::vector<std::int64_t> segment_filled(layout.segments.size());
    for (std::size_t parameter = 0; parameter < parameters.size(); ++parameter) {
      const Location& location = layout.locations[parameter];
      const Piece& piece = layout.pieces[location.piece];
      const std::int64_t start = piece.whole_offset + location.offset;
      ASSERT_GE(start, segment_filled[piece.segment]);
      ASSERT_EQ(start % kAlignment, 0);
      segment_filled[piece.segment] = start + location.numel;
      ASSERT_LE(piece.whole_offset + piece.block * ranks, layout.segments[piece.segment].whole_numel);

      std::int64_t next = 0;
      for (int rank = 0; rank < ranks; ++rank) {
        const Range range = layout.owned(parameter, rank);
        if (range.count == 0) continue;
        ASSERT_EQ(range.first, next);
        ASSERT_EQ(rank * piece.block + layout.offset_in_block(parameter, rank), location.offset + range.first);
        ASSERT_LE(layout.offset_in_block(parameter, rank) + range.count, piece.block);
        next += range.count;
      }
      ASSERT_EQ(next, location.numel);
    }
  }
}

TEST(Timeline, BackwardMirrorsForward) {
  // The root holds a frozen unit that made no node, then unit 2 twice, with unit 3 between.
  const Recording forward{.spans = {{0, {10, 1}, {50, 10}, true},
                                    {1, {10, 2}, {10, 3}, false},
                                    {2, {10, 4}, {20, 5}, true},
                                    {3, {20, 6}, {30, 7}, false},
                                    {2, {30, 8}, {40, 9}, true}}};
  const std::vector<Step> expected{{Action::Hold, 0, 50},    {Action::Hold, 2, 40},    {Action::Release, 2, 30},
                                   {Action::Hold, 3, 30},    {Action::Release, 3, 20}, {Action::Hold, 2, 20},
                                   {Action::Release, 2, 10}, {Action::Reduce, 2, 10},  {Action::Release, 0, 10},
                                   {Action::Reduce, 0, 10}};
  EXPECT_EQ(plan_backward(std::vector{&forward}, /*reduce=*/true), expected);
  EXPECT_EQ(plan_backward(std::vector{&forward}, /*reduce=*/false).size(), expected.size() - 2);
}

TEST(Timeline, HastenedReductionsKeepTheirOrder) {
  const Recording forward{.spans = {{0, {0, 1}, {90, 8}, true},
                                    {1, {0, 2}, {90, 7}, true},
                                    {2, {0, 3}, {90, 6}, true},
                                    {3, {0, 4}, {90, 5}, true}}};
  const std::vector<std::uint64_t> last_use{5, 70, kStillOpen, 60};
  std::vector<Step> steps = hasten_reductions(plan_backward(std::vector{&forward}, true), last_use);
  std::erase_if(steps, [](const Step& step) { return step.action != Action::Reduce; });
  const std::vector<Step> expected{
      {Action::Reduce, 3, 60}, {Action::Reduce, 2, 60}, {Action::Reduce, 1, 60}, {Action::Reduce, 0, 5}};
  EXPECT_EQ(steps, expected);
}

TEST(Timeline, FullBucketsGoAsSoonAsTheyAreComplete) {
  const Recording forward{.spans = {{0, {10, 1}, {50, 4}, true}, {1, {20, 2}, {40, 3}, true}}};
  std::vector<Step> steps = plan_backward(std::vector{&forward}, true);
  // Piece 0 is used by the unit's first node, piece 1 by none, and piece 2 would be alone in a short bucket.
  const std::vector<PieceUse> pieces{{9, 10}, {9, kStillOpen}, {1, 12}, {5, 15}, {3, 44}, {3, 47}};
  add_early_reductions(steps, 0, pieces, 5);
  const std::vector<Step> expected{
      {Action::Hold, 0, 50},   {Action::ReduceEarly, 0, 44, {5, 4}}, {Action::Hold, 1, 40},    {Action::Release, 1, 20},
      {Action::Reduce, 1, 20}, {Action::ReduceEarly, 0, 15, {3}},    {Action::Release, 0, 10}, {Action::Reduce, 0, 10}};
  EXPECT_EQ(steps, expected);
}

TEST(JoinedTransfers, AreShortAtBothEndsAndBoundedInBetween) {
  using Counts = std::vector<std::size_t>;
  constexpr std::int64_t kMiB = 1 << 20;
  EXPECT_EQ(join_transfers(std::vector<std::int64_t>(20, kMiB)), (Counts{1, 1, 2, 4, 4, 4, 2, 1, 1}));
  EXPECT_EQ(join_transfers(std::vector<std::int64_t>(4, 5 * kMiB)), (Counts{1, 1, 1, 1}));
  EXPECT_EQ(join_transfers({}), Counts{});
}

}  // namespace
}  // namespace shoal::fsdp
