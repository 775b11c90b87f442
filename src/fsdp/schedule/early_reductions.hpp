#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "fsdp/autograd/backward_watch.hpp"
#include "fsdp/runtime/collectives.hpp"
#include "fsdp/schedule/timeline.hpp"
#include "fsdp/schedule/unit_tree.hpp"

namespace shoal::fsdp {

/// Lets the gradients of large units leave for other hosts in buckets, while the rest of the unit still computes.
///
/// When a bucket is complete follows from a rank's own graph, whereas all ranks must make the same calls in the same
/// order. So they compare their plans as the backward starts, and reduce whole units if those differ.
class EarlyReductions {
 public:
  EarlyReductions() = default;
  /// Does not communicate.
  EarlyReductions(const Graph& graph, const UnitTree& units, const std::vector<Step>& steps);

  /// A collective, if any unit is worth cutting. Adds early reductions to `steps`, after the first.
  void agree_on(std::vector<Step>& steps, const UnitTree& units, Collectives& collectives) const;

 private:
  /// The units that are worth cutting, which are the same on all ranks.
  std::vector<std::size_t> units_;
  std::vector<Step> steps_;
  std::vector<std::uint64_t> plan_;
};

}  // namespace shoal::fsdp
