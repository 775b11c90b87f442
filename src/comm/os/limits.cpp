#include "comm/os/limits.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "comm/os/memory.hpp"

namespace shoal::comm {
namespace {

namespace fs = std::filesystem;

struct ControlGroup {
  fs::path folder;
  bool version_2 = false;
};

bool lists_controller(const std::string& list, const std::string& controller) {
  return ("," + list + ",").find("," + controller + ",") != std::string::npos;
}

/// This process's group in version 2's one hierarchy, or in that of version 1 which has the controller.
std::optional<fs::path> own_group(const fs::path& root, const std::string& controller, bool version_2) {
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string number, controllers, group;
       std::getline(file, number, ':') && std::getline(file, controllers, ':') && std::getline(file, group);) {
    if (version_2 ? number == "0" : lists_controller(controllers, controller)) return group;
  }
  return std::nullopt;
}

std::vector<ControlGroup> enclosing_groups(const fs::path& root, const std::string& controller) {
  std::vector<ControlGroup> groups;
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    std::string skipped;
    std::string top_group;
    std::string mount_point;
    std::string type;
    std::string options;
    std::istringstream(line) >> skipped >> skipped >> skipped >> top_group >> mount_point;
    std::istringstream(line.substr(std::min(line.find(" - "), line.size()))) >> skipped >> type >> skipped >> options;
    const bool version_2 = type == "cgroup2";
    if (!version_2 && !(type == "cgroup" && lists_controller(options, controller))) continue;

    // A container often has only its own part of the hierarchy mounted.
    const fs::path below = own_group(root, controller, version_2).value_or(top_group).lexically_relative(top_group);
    if (!below.empty() && *below.begin() == "..") continue;
    fs::path folder = root / fs::path(mount_point).relative_path();
    groups.push_back({folder, version_2});
    for (const fs::path& name : below) groups.push_back({folder /= name, version_2});
  }
  return groups;
}

}  // namespace

// With no limit, version 2 has "max" and version 1 has -1.
std::optional<int> core_quota(const fs::path& root) {
  std::optional<int> least;
  for (const auto& [folder, version_2] : enclosing_groups(root, "cpu")) {
    long quota = 0;
    long period = 0;
    if (version_2) {
      std::ifstream(folder / "cpu.max") >> quota >> period;
    } else {
      std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
      std::ifstream(folder / "cpu.cfs_period_us") >> period;
    }
    if (quota <= 0 || period <= 0) continue;
    const auto cores = static_cast<int>((quota + period - 1) / period);
    least = std::min(cores, least.value_or(cores));
  }
  return least;
}

std::size_t memory_limit(const fs::path& root) {
  std::size_t least = physical_memory_bytes();
  if (rlimit limit{}; getrlimit(RLIMIT_RSS, &limit) == 0) least = std::min<std::size_t>(least, limit.rlim_cur);
  for (const auto& [folder, version_2] : enclosing_groups(root, "memory")) {
    std::size_t bytes = 0;
    if (std::ifstream(folder / (version_2 ? "memory.max" : "memory.limit_in_bytes")) >> bytes)
      least = std::min(least, bytes);
  }
  return least;
}

}  // namespace shoal::comm
