#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "fsdp/autograd/backward_watch.hpp"
#include "fsdp/autograd/taps.hpp"
#include "fsdp/runtime/collectives.hpp"
#include "fsdp/schedule/timeline.hpp"
#include "fsdp/schedule/unit_tree.hpp"

namespace shoal::fsdp {

/// Finds the large matrices whose gradients a backward can reduce from their factors, at the nodes that have those.
///
/// That follows from a rank's own graph. So the ranks compare their plans as the backward starts, and build whole
/// gradients if those differ.
class FactoredReductions {
 public:
  struct Site {
    Tap tap;
    std::size_t unit = 0;
    std::size_t piece = 0;
    bool is_agreed = false;
  };

  /// Does not communicate.
  void plan(const Graph& graph, const UnitTree& units, std::span<const Step> steps);
  /// A collective, if any unit has such a matrix.
  void agree(const UnitTree& units, Collectives& collectives);
  /// In the order in which they run.
  std::span<Site> sites() { return sites_; }

 private:
  /// The units that have such a matrix, which are the same on all ranks.
  std::vector<std::size_t> units_;
  std::vector<Site> sites_;
  std::vector<std::uint64_t> plan_;
};

}  // namespace shoal::fsdp
