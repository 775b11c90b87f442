#include "checkpoint/random_sources.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>
#include <utility>

namespace shoal::checkpoint {
namespace {

TEST(RandomSources, RanksKeepTheirOwnAndNoTwoShareOne) {
  constexpr int kOldRanks = 6;
  for (unsigned survivors = 1; survivors < 1U << kOldRanks; ++survivors) {
    std::vector<int> saved;
    for (int old = 0; old < kOldRanks; ++old) {
      if ((survivors >> old & 1U) != 0) saved.push_back(old);
    }
    for (int size = 1; size <= 2 * kOldRanks; ++size) {
      std::set<std::pair<int, std::uint64_t>> sources;
      int unsalted = 0;
      for (int rank = 0; rank < size; ++rank) {
        const RandomSource source = choose_random_source(saved, size, rank);
        EXPECT_TRUE(std::ranges::binary_search(saved, source.rank));
        EXPECT_EQ(source.rank == rank && source.salt == 0, std::ranges::binary_search(saved, rank));
        sources.emplace(source.rank, source.salt);
        unsalted += source.salt == 0 ? 1 : 0;
      }
      EXPECT_EQ(std::ssize(sources), size);
      EXPECT_EQ(unsalted, std::min(size, static_cast<int>(saved.size())));
    }
  }
}

}  // namespace
}  // namespace shoal::checkpoint
