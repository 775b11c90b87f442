#include "fsdp/schedule/early_steps.hpp"

#include <algorithm>
#include <unordered_set>

#include "fsdp/gradients/reduction_batch.hpp"
#include "fsdp/schedule/plan_agreement.hpp"

namespace shoal::fsdp {

void EarlySteps::plan(std::span<const c10::TensorImpl* const> leaves, const UnitTree& units,
                      std::span<const Step> steps, std::span<const Recording* const> sources,
                      std::span<const std::uint64_t> last_use) {
  // A call without gradients may have been a checkpoint's, which a nested backward repeats.
  std::vector<bool> may_return(units.size());
  for (const Recording* recording : sources) {
    for (const Span& span : recording->spans) may_return[span.unit] = may_return[span.unit] || !span.trainable;
  }
  const std::unordered_set<const c10::TensorImpl*> accumulated(leaves.begin(), leaves.end());
  const auto is_in_loss = [&](const Shard& shard) {
    return accumulated.contains(shard.parameter.unsafeGetTensorImpl());
  };
  for (const Step& step : steps) {
    if (step.action != Action::Reduce) continue;
    reduced_.push_back(step.unit);
    const bool is_last = !may_return[step.unit] && step.node <= last_use[step.unit];
    const ScheduledUnit& unit = units[step.unit];
    // One rank alone may have exported a weight, so that must be known before the ranks compare their plans.
    if (is_last && !unit.has_exported_weight() && std::ranges::none_of(unit.store.shards(), is_in_loss))
      chosen_.push_back(step.unit);
  }
}

void EarlySteps::agree(const UnitTree& units, Collectives& collectives) {
  for (const std::size_t unit : find_disagreement(chosen_, reduced_, units, collectives)) std::erase(chosen_, unit);
}

bool EarlySteps::includes(const ScheduledUnit& unit) const {
  return std::ranges::count(chosen_, unit.index) > 0 && unit.syncs_gradients() && is_reduced_plainly(unit) &&
         unit.store.has_values() && !unit.options.writes_weights && !unit.is_pinned() && !unit.has_exported_weight();
}

}  // namespace shoal::fsdp
