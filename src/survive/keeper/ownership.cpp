#include "survive/keeper/ownership.hpp"

namespace shoal::survival {

Ownership::Verdict Ownership::admit(const Origin& origin) {
  const auto [entry, is_first] = by_local_rank_.try_emplace(origin.local_rank);
  Last& last = entry->second;
  const bool is_same_wrapper = origin.wrapper == last.origin.wrapper;
  // The launcher counts no attempt when it restarts the ranks because hosts have come or gone.
  const bool is_later =
      origin.attempt > last.origin.attempt || (origin.attempt == last.origin.attempt && last.was_interrupted);
  const bool is_restart = origin.job == last.origin.job && !is_same_wrapper && !last.is_repeat && is_later;

  if (!is_same_wrapper) last.jobs.clear();
  last.is_repeat = !last.jobs.insert(origin.job).second;
  last.origin = origin;
  last.was_interrupted = false;
  if (is_first) return Verdict::First;
  return is_restart ? Verdict::Restart : Verdict::OtherJob;
}

void Ownership::note_interruption() {
  for (auto& [local_rank, last] : by_local_rank_) last.was_interrupted = true;
}

}  // namespace shoal::survival
