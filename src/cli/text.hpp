#pragma once

#include <cstddef>
#include <set>
#include <string>
#include <vector>

#include "shoal/comm/communicator.hpp"

namespace shoal::cli {

std::string join(const std::vector<std::string>& parts, const std::string& separator);

/// "1 rank", "2 ranks".
std::string counted(std::size_t count, const std::string& noun);

/// "0-3,8".
std::string ranges(const std::set<int>& numbers);

/// "6 ranks on 2 hosts over shm and tcp".
std::string summary(const comm::Description& group);

}  // namespace shoal::cli
