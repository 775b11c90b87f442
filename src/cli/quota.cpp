#include "cli/quota.hpp"

#include <algorithm>
#include <fstream>
#include <sstream>
#include <string>

namespace shoal::cli {
namespace {

namespace fs = std::filesystem;

bool lists_cpu(const std::string& controllers) { return ("," + controllers + ",").find(",cpu,") != std::string::npos; }

/// This process's group in version 2's one hierarchy, or in that of version 1 which has the CPU controller.
std::optional<fs::path> own_group(const fs::path& root, bool version_2) {
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string number, controllers, group;
       std::getline(file, number, ':') && std::getline(file, controllers, ':') && std::getline(file, group);) {
    if (version_2 ? number == "0" : lists_cpu(controllers)) return group;
  }
  return std::nullopt;
}

/// With no limit, version 2 has "max" and version 1 has -1.
std::optional<int> limit_in(const fs::path& folder, bool version_2) {
  long quota = 0;
  long period = 0;
  if (version_2) {
    std::ifstream(folder / "cpu.max") >> quota >> period;
  } else {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>((quota + period - 1) / period);
}

}  // namespace

std::optional<int> core_quota(const fs::path& root) {
  std::optional<int> least;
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
    if (!version_2 && !(type == "cgroup" && lists_cpu(options))) continue;

    const auto consider = [&](const fs::path& folder) {
      if (const std::optional<int> limit = limit_in(folder, version_2))
        least = std::min(*limit, least.value_or(*limit));
    };
    // A container often has only its own part of the hierarchy mounted.
    const fs::path below = own_group(root, version_2).value_or(top_group).lexically_relative(top_group);
    if (!below.empty() && *below.begin() == "..") continue;
    fs::path folder = root / fs::path(mount_point).relative_path();
    consider(folder);
    for (const fs::path& name : below) consider(folder /= name);
  }
  return least;
}

}  // namespace shoal::cli
