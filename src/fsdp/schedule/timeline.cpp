#include "fsdp/schedule/timeline.hpp"

#include <algorithm>
#include <functional>
#include <map>
#include <utility>

namespace shoal::fsdp {

std::vector<Step> plan_backward(std::span<const Recording* const> recordings, bool reduce) {
  std::vector<std::pair<std::uint64_t, Step>> events;
  std::map<std::size_t, Moment> first_trainable_hold;
  for (const Recording* recording : recordings) {
    for (const Span& span : recording->spans) {
      if (!span.needs_backward()) continue;
      events.emplace_back(span.end.tick, Step{Action::Hold, span.unit, span.end.node});
      events.emplace_back(span.begin.tick, Step{Action::Release, span.unit, span.begin.node});
      if (!reduce || !span.trainable) continue;
      Moment& first = first_trainable_hold[span.unit];
      if (span.begin.tick < first.tick) first = span.begin;
    }
  }
  for (const auto& [unit, moment] : first_trainable_hold) {
    events.emplace_back(moment.tick, Step{Action::Reduce, unit, moment.node});
  }
  std::ranges::stable_sort(events, std::greater<>(), &std::pair<std::uint64_t, Step>::first);

  std::vector<Step> steps;
  steps.reserve(events.size());
  for (const auto& event : events) steps.push_back(event.second);
  return steps;
}

std::vector<Step> hasten_reductions(std::span<const Step> steps, std::span<const std::uint64_t> last_use) {
  std::vector<Step> result;
  std::uint64_t due = steps.empty() ? 0 : steps.front().node;
  for (const Action action : {Action::Hold, Action::Reduce, Action::Release}) {
    for (const Step& step : steps) {
      if (step.action != action) continue;
      if (action == Action::Reduce) due = std::min(due, last_use[step.unit]);
      result.push_back({action, step.unit, action == Action::Release ? 0 : due});
    }
  }
  return result;
}

void add_early_reductions(std::vector<Step>& steps, std::size_t unit, std::span<const PieceUse> pieces,
                          std::int64_t bucket_bytes) {
  const auto reduces_unit = [&](const Step& step) { return step.action == Action::Reduce && step.unit == unit; };
  const std::uint64_t due = std::ranges::find_if(steps, reduces_unit)->node;
  std::vector<std::size_t> order;
  for (std::size_t piece = 0; piece < pieces.size(); ++piece) {
    if (pieces[piece].last_use != kStillOpen && pieces[piece].last_use > due) order.push_back(piece);
  }
  std::ranges::stable_sort(order, std::greater<>(), [&](std::size_t piece) { return pieces[piece].last_use; });

  std::vector<std::size_t> bucket;
  std::int64_t bytes = 0;
  for (const std::size_t piece : order) {
    bucket.push_back(piece);
    bytes += pieces[piece].bytes;
    if (bytes < bucket_bytes) continue;
    const std::uint64_t node = pieces[piece].last_use;
    const auto later = std::find_if(steps.begin() + 1, steps.end(), [&](const Step& step) { return step.node < node; });
    steps.insert(later, {Action::ReduceEarly, unit, node, std::exchange(bucket, {})});
    bytes = 0;
  }
}

}  // namespace shoal::fsdp
