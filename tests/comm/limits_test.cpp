#include "comm/os/limits.hpp"

#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>
#include <map>
#include <string>

namespace shoal::comm::test {
namespace {

using Files = std::map<std::string, std::string>;

template <class Limit>
Limit limit_with(Limit (*find)(const std::filesystem::path&), const Files& files) {
  std::string root = std::filesystem::temp_directory_path() / "shoal-test-XXXXXX";
  if (!mkdtemp(root.data())) throw std::runtime_error("cannot make a folder");
  for (const auto& [name, text] : files) {
    const std::filesystem::path path = std::filesystem::path(root) / name;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text << '\n';
  }
  const Limit limit = find(root);
  std::filesystem::remove_all(root);
  return limit;
}

std::optional<int> quota_with(const Files& files) { return limit_with(core_quota, files); }

constexpr const char* kVersion2 = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate";

TEST(Quota, IsTheLeastOnTheWayToTheOwnGroup) {
  EXPECT_EQ(quota_with({{"proc/self/mountinfo", kVersion2},
                        {"proc/self/cgroup", "0::/job/step/task"},
                        {"sys/fs/cgroup/other/cpu.max", "100000 100000"},
                        {"sys/fs/cgroup/job/cpu.max", "250000 100000"},
                        {"sys/fs/cgroup/job/step/cpu.max", "800000 100000"},
                        {"sys/fs/cgroup/job/step/task/cpu.max", "max 100000"}}),
            3);
}

TEST(Quota, IsFoundAtTheTopOfAContainersOwnHierarchy) {
  EXPECT_EQ(quota_with({{"proc/self/mountinfo", kVersion2},
                        {"proc/self/cgroup", "0::/"},
                        {"sys/fs/cgroup/cpu.max", "200000 100000"}}),
            2);
}

TEST(Quota, IsFoundUnderVersion1) {
  for (const std::string top : {"/", "/docker/abc"}) {
    const std::string folder = std::string("sys/fs/cgroup/cpu,cpuacct") + (top == "/" ? "/docker/abc" : "");
    EXPECT_EQ(quota_with({{"proc/self/mountinfo",
                           "39 36 0:35 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n37 36 0:33 " + top +
                               " /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct"},
                          {"proc/self/cgroup", "3:cpuset:/\n2:cpu,cpuacct:/docker/abc/inner\n0::/"},
                          {folder + "/cpu.cfs_quota_us", "400000"},
                          {folder + "/cpu.cfs_period_us", "100000"},
                          {folder + "/inner/cpu.cfs_quota_us", "-1"},
                          {folder + "/inner/cpu.cfs_period_us", "100000"}}),
              4);
  }
}

TEST(Quota, IsAbsentWithoutALimit) {
  EXPECT_EQ(quota_with({}), std::nullopt);
  EXPECT_EQ(quota_with({{"proc/self/mountinfo", kVersion2},
                        {"proc/self/cgroup", "0::/job"},
                        {"sys/fs/cgroup/job/cpu.max", "max 100000"}}),
            std::nullopt);
}

TEST(MemoryLimit, IsTheLeastOfTheMachinesAndAllEnclosingGroups) {
  Files files = {{"proc/self/mountinfo", kVersion2},
                 {"proc/self/cgroup", "4:memory:/job\n0::/job/task"},
                 {"sys/fs/cgroup/job/task/memory.max", "max"}};
  EXPECT_EQ(limit_with(memory_limit, files), limit_with(memory_limit, {}));
  files["sys/fs/cgroup/job/memory.max"] = "5000000";
  EXPECT_EQ(limit_with(memory_limit, files), 5'000'000);
  files["proc/self/mountinfo"] += "\n38 36 0:34 / /sys/fs/memory rw - cgroup cgroup rw,memory";
  files["sys/fs/memory/memory.limit_in_bytes"] = "9223372036854771712";
  files["sys/fs/memory/job/memory.limit_in_bytes"] = "3000000";
  EXPECT_EQ(limit_with(memory_limit, files), 3'000'000);
}

}  // namespace
}  // namespace shoal::comm::test
