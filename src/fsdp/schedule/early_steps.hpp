#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "fsdp/schedule/timeline.hpp"
#include "fsdp/schedule/unit_tree.hpp"

namespace shoal::fsdp {

/// Finds the units that the optimizer may step as soon as they are reduced, because the rest of the backward has no use
/// for them. The others are left for the ordinary step.
class EarlySteps {
 public:
  /// Does not communicate. `last_use` has, for each unit, the lowest node that sends it a gradient.
  void plan(std::span<const c10::TensorImpl* const> leaves, const UnitTree& units, std::span<const Step> steps,
            std::span<const Recording* const> sources, std::span<const std::uint64_t> last_use);
  /// A collective, if there is a plan. Ranks whose plans differ step nothing early.
  void agree(const UnitTree& units, Collectives& collectives);
  /// Asked when the unit's reduction is due.
  bool includes(const ScheduledUnit& unit) const;

 private:
  std::vector<std::size_t> reduced_;
  std::vector<std::uint64_t> chosen_;
};

}  // namespace shoal::fsdp
