#pragma once

#include <cstdint>
#include <vector>

namespace shoal::checkpoint {

/// Where a rank's random numbers come from after a load.
struct RandomSource {
  /// The old rank whose generators it takes.
  int rank = 0;
  /// Unless it is 0, another rank takes them too, so this one must seed its own from them and from this number.
  std::uint64_t salt = 0;
};

/// `saved` has the old ranks whose states are there, in rising order, and `size` is the new number of ranks.
///
/// A rank keeps its own. The others take those that are left over, and after that draw from each old rank in turn. So
/// neighbours that drew the same numbers, as tensor parallelism needs, are followed by neighbours that do.
RandomSource choose_random_source(const std::vector<int>& saved, int size, int rank);

}  // namespace shoal::checkpoint
