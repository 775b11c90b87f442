#include "checkpoint/random_sources.hpp"

#include <algorithm>

#include "comm/hash.hpp"

namespace shoal::checkpoint {

RandomSource choose_random_source(const std::vector<int>& saved, int size, int rank) {
  const auto own = std::ranges::lower_bound(saved, rank);
  if (saved.empty() || (own != saved.end() && *own == rank)) return {rank};
  const auto left_over = std::ranges::lower_bound(saved, size);
  // Its place among the ranks that have none of their own.
  auto place = rank - (own - saved.begin());
  if (place < saved.end() - left_over) return {left_over[place]};
  place -= saved.end() - left_over;
  return {saved[place % std::ssize(saved)], comm::Hash().add(size).add(place / std::ssize(saved)).value() | 1U};
}

}  // namespace shoal::checkpoint
