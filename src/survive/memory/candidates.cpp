#include "survive/memory/candidates.hpp"

#include <algorithm>
#include <functional>
#include <tuple>
#include <utility>

#include "comm/text.hpp"

namespace shoal::survival {
namespace {

/// The rank itself if it is there, as it then reads its own shards. Otherwise the host's ranks take turns.
int choose_reader(const FoundRecord& each, const std::vector<std::string>& hosts) {
  std::vector<int> neighbours;
  for (int rank = 0; rank < std::ssize(hosts); ++rank) {
    if (hosts[rank] != hosts[each.seen_by]) continue;
    if (rank == each.rank) return rank;
    neighbours.push_back(rank);
  }
  return neighbours[each.rank % neighbours.size()];
}

}  // namespace

std::vector<Candidate> find_candidates(const std::vector<FoundRecord>& found, const std::vector<std::string>& hosts) {
  std::map<std::pair<std::int64_t, std::int64_t>, Candidate, std::greater<>> by_age;
  for (FoundRecord each : found) {
    if (each.rank == kInvalidRank) continue;
    Candidate& candidate = by_age[{each.generation, each.serial}];
    candidate.step = each.step;
    candidate.ranks = each.ranks;
    candidate.is_committed |= each.is_committed;
    each.seen_by = choose_reader(each, hosts);
    const auto [entry, is_first] = candidate.records.try_emplace(each.rank, each);
    if (!is_first && each.seen_by == each.rank) entry->second = each;
  }
  std::vector<Candidate> candidates;
  for (const auto& [age, candidate] : by_age) {
    // Otherwise the fault came while ranks were writing it, and the step before has all their own values.
    if (candidate.is_complete() || candidate.is_committed) candidates.push_back(candidate);
  }
  return candidates;
}

std::string describe_loss(const std::vector<FoundRecord>& found) {
  const auto age = [](const FoundRecord& each) { return std::tuple(each.is_committed, each.generation, each.serial); };
  const auto newest = std::ranges::max_element(found, {}, age);
  if (newest == found.end() || !newest->is_committed) return "";
  std::vector<int> missing;
  for (int rank = 0; rank < newest->ranks; ++rank) {
    const auto is_it = [&](const FoundRecord& each) {
      return each.rank == rank && each.generation == newest->generation && each.serial == newest->serial;
    };
    if (std::ranges::none_of(found, is_it)) missing.push_back(rank);
  }
  return "the state" + (missing.empty() ? "" : " of " + comm::ranks_text(missing)) + " after step " +
         std::to_string(newest->step) + " is gone";
}

}  // namespace shoal::survival
