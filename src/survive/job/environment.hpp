#pragma once

#include <algorithm>
#include <iterator>
#include <map>
#include <string>

#include "survive/job/hosts.hpp"

namespace shoal::survival {

inline int rank_among(const Membership& members, int member) {
  return static_cast<int>(std::distance(members.begin(), members.find(member)));
}

/// The variables of a launcher that tell `member` its place.
inline std::map<std::string, std::string> environment_for(int member, const Membership& members, const Hosts& hosts) {
  const auto is_local = [&](const auto& entry) { return hosts.is_local(entry.first); };
  return {{"RANK", std::to_string(rank_among(members, member))},
          {"WORLD_SIZE", std::to_string(members.size())},
          {"LOCAL_RANK", std::to_string(hosts.local_rank(member))},
          {"LOCAL_WORLD_SIZE", std::to_string(std::ranges::count_if(members, is_local))},
          {"MASTER_ADDR", hosts.address(members.begin()->first)}};
}

}  // namespace shoal::survival
