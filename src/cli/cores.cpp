#include "cli/cores.hpp"

#include <algorithm>
#include <cstddef>
#include <fstream>
#include <map>
#include <string>
#include <utility>

namespace shoal::cli {
namespace {

int topology_number(int cpu, const std::string& name, int otherwise) {
  std::ifstream file("/sys/devices/system/cpu/cpu" + std::to_string(cpu) + "/topology/" + name);
  int number = 0;
  return file >> number ? number : otherwise;
}

}  // namespace

std::vector<Core> usable_cores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return {};
  std::map<std::pair<int, int>, Core> by_place;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    const int socket = topology_number(cpu, "physical_package_id", 0);
    const int first_sibling = topology_number(cpu, "thread_siblings_list", cpu);
    by_place[{socket, first_sibling}].push_back(cpu);
  }
  std::vector<Core> cores;
  cores.reserve(by_place.size());
  for (auto& [place, core] : by_place) cores.push_back(std::move(core));
  return cores;
}

CoreShare share_of_cores(const std::vector<Core>& cores, std::optional<int> quota, int rank, int ranks) {
  std::vector<Core> units = cores;
  if (std::ssize(units) < ranks) {
    units.clear();
    for (const Core& core : cores) {
      for (const int cpu : core) units.push_back({cpu});
    }
  }
  const int each = static_cast<int>(units.size()) / ranks;
  if (each == 0) return {};
  // Under a quota the machine is shared with other jobs, which would all pick the same first cores.
  if (quota && *quota < std::ssize(units)) return {.threads = std::max(1, *quota / ranks)};
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  for (int unit = rank * each; unit < (rank + 1) * each; ++unit) {
    for (const int cpu : units[static_cast<std::size_t>(unit)]) CPU_SET(cpu, &cpus);
  }
  return {.cpus = cpus, .threads = each};
}

}  // namespace shoal::cli
