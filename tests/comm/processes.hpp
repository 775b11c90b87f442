#pragma once

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <filesystem>

#include "job.hpp"

namespace shoal::comm::test {

/// Forks one process for each rank. Those in `victims` need not end well, and are killed once the rest are done.
inline void run_processes(const std::string& layout, const std::vector<int>& victims,
                          const std::function<void(Store&, int)>& body) {
  std::string directory = std::filesystem::temp_directory_path() / "shoal-test-XXXXXX";
  ASSERT_NE(mkdtemp(directory.data()), nullptr);
  std::fflush(nullptr);
  std::vector<pid_t> children;
  for (int rank = 0; rank < std::ssize(layout); ++rank) {
    children.push_back(fork());
    ASSERT_GE(children.back(), 0);
    if (children.back() != 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(100);
    DirectoryStore store(directory);
    try {
      body(store, rank);
    } catch (const std::exception& error) {
      ADD_FAILURE() << "rank " << rank << ": " << error.what();
    }
    std::fflush(nullptr);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  for (int rank = 0; rank < std::ssize(layout); ++rank) {
    if (std::ranges::count(victims, rank) > 0) continue;
    int status = -1;
    waitpid(children[rank], &status, 0);
    EXPECT_EQ(status, 0) << "rank " << rank << " of " << layout;
  }
  for (const int rank : victims) {
    kill(children[rank], SIGKILL);
    waitpid(children[rank], nullptr, 0);
  }
  std::filesystem::remove_all(directory);
}

inline void run_group_of_processes(const std::string& layout, const std::vector<int>& victims,
                                   const std::function<void(Communicator&)>& body) {
  run_processes(layout, victims, [&](Store& store, int rank) {
    Communicator group(store, rank, static_cast<int>(layout.size()), options_for(layout, rank));
    body(group);
  });
}

}  // namespace shoal::comm::test
