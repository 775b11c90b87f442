#pragma once

#include <iterator>
#include <map>
#include <string>

#include "shoal/backend/launch.hpp"
#include "survive/job/hosts.hpp"

namespace shoal::survival {

inline int rank_among(const Membership& members, int member) {
  return static_cast<int>(std::distance(members.begin(), members.find(member)));
}

/// The variables that tell `member` its place. `first` is what its launcher said at the job's start. Once the job has
/// shrunk, they include that launcher's own, if they are set.
std::map<std::string, std::string> environment_for(int member, const Membership& members, const Hosts& hosts,
                                                   const Launch& first);

}  // namespace shoal::survival
