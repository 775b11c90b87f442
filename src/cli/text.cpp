#include "cli/text.hpp"

namespace shoal::cli {

std::string join(const std::vector<std::string>& parts, const std::string& separator) {
  std::string text;
  for (std::size_t i = 0; i < parts.size(); ++i) text.append(i == 0 ? "" : separator).append(parts[i]);
  return text;
}

std::string counted(std::size_t count, const std::string& noun) {
  return std::to_string(count) + " " + noun + (count == 1 ? "" : "s");
}

std::string ranges(const std::set<int>& numbers) {
  std::vector<std::string> runs;
  for (const int number : numbers) {
    if (!numbers.contains(number - 1)) {
      runs.push_back(std::to_string(number));
    } else if (!numbers.contains(number + 1)) {
      runs.back().append("-").append(std::to_string(number));
    }
  }
  return join(runs, ",");
}

std::string summary(const comm::Description& group) {
  std::set<int> hosts;
  for (const auto& member : group.members) hosts.insert(member.host);
  const std::string text = counted(group.members.size(), "rank") + " on " + counted(hosts.size(), "host");
  return group.transports.empty() ? text : text + " over " + join(group.transports, " and ");
}

}  // namespace shoal::cli
