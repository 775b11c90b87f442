#pragma once

#include <cstdint>
#include <vector>

#include "comm/hosts/topology.hpp"

/// Who sends what to whom in a large call.
///
/// A lane's data is cut into one *block* for each host, which must end up with that block's total. The sums climb
/// Topology's tree in *levels*. A level joins several *branches* of the tree, and in each branch one host holds the
/// sum so far of each block. That host sends it to the block's holder in the joined branch, unless it is the holder
/// itself. So every host sends every block but its own exactly once, which is the least possible, and the order of
/// additions is the tree's however the levels are cut. A gather takes the same routes backwards.
namespace shoal::comm {

struct Level {
  struct Trade {
    int host = 0;
    int branch = 0;
    std::vector<int> given;  ///< Blocks.
    std::vector<int> taken;  ///< Positions in `kept`.
  };

  int branches = 0;
  int my_branch = 0;
  std::vector<int> kept;  ///< The blocks that this host holds after the level.
  /// Starts with the next host, so that the hosts do not all send to the same one first.
  std::vector<Trade> trades;
};

/// The levels as one host sees them, from the leaves up.
using Routes = std::vector<Level>;

enum class Fan : std::uint8_t {
  Narrow,  ///< Two branches to a level: recursive halving, with few messages.
  Wide,    ///< Few levels, which spreads evenly what the hosts receive. Up to 64 hosts, a direct exchange.
};

Routes plan_routes(const Topology& topology, int host, Fan fan);

}  // namespace shoal::comm
