#include "survive/memory/candidates.hpp"

#include <algorithm>
#include <functional>
#include <tuple>
#include <utility>

#include "comm/net/wording.hpp"

namespace shoal::survival {
namespace {

/// The rank itself if it is there, as it then reads its own shards. Otherwise the host's ranks take turns.
int choose_reader(const Sighting& sighting, const std::vector<std::string>& hosts) {
  std::vector<int> neighbours;
  for (int rank = 0; rank < std::ssize(hosts); ++rank) {
    if (hosts[rank] != hosts[sighting.seen_by]) continue;
    if (rank == sighting.rank) return rank;
    neighbours.push_back(rank);
  }
  return neighbours[sighting.rank % neighbours.size()];
}

}  // namespace

std::vector<Candidate> find_candidates(const std::vector<Sighting>& sightings, const std::vector<std::string>& hosts) {
  std::map<std::pair<std::int64_t, std::int64_t>, Candidate, std::greater<>> by_age;
  for (Sighting sighting : sightings) {
    if (sighting.rank == kSpoiltRank) continue;
    Candidate& candidate = by_age[{sighting.generation, sighting.step}];
    candidate.generation = sighting.generation;
    candidate.step = sighting.step;
    candidate.ranks = sighting.ranks;
    candidate.is_committed |= sighting.is_committed;
    sighting.seen_by = choose_reader(sighting, hosts);
    const auto [entry, is_first] = candidate.records.try_emplace(sighting.rank, sighting);
    if (!is_first && sighting.seen_by == sighting.rank) entry->second = sighting;
  }
  std::vector<Candidate> candidates;
  for (const auto& [age, candidate] : by_age) {
    // Otherwise the fault came while ranks were writing it, and the step before has all their own values.
    if (candidate.is_complete() || candidate.is_committed) candidates.push_back(candidate);
  }
  return candidates;
}

std::string describe_loss(const std::vector<Sighting>& sightings) {
  const auto age = [](const Sighting& each) { return std::tuple(each.is_committed, each.generation, each.step); };
  const auto newest = std::ranges::max_element(sightings, {}, age);
  if (newest == sightings.end() || !newest->is_committed) return "";
  std::vector<int> missing;
  for (int rank = 0; rank < newest->ranks; ++rank) {
    const auto is_it = [&](const Sighting& each) {
      return each.rank == rank && each.generation == newest->generation && each.step == newest->step;
    };
    if (std::ranges::none_of(sightings, is_it)) missing.push_back(rank);
  }
  return "the state" + (missing.empty() ? "" : " of " + comm::ranks_text(missing)) + " after step " +
         std::to_string(newest->step) + " is gone";
}

}  // namespace shoal::survival
