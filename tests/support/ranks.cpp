#include "support/ranks.hpp"

#include <ATen/Parallel.h>
#include <gtest/gtest-spi.h>
#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <map>
#include <sstream>
#include <string>
#include <thread>

namespace shoal::test {
namespace {

// A child hangs in its first parallel region if its parent ever started OpenMP's threads.
const bool kSingleThreaded = (at::set_num_threads(1), true);

// Prints failures as they happen, since a rank may be killed later.
class RankReporter : public testing::ScopedFakeTestPartResultReporter {
 public:
  explicit RankReporter(int rank) : ScopedFakeTestPartResultReporter(INTERCEPT_ALL_THREADS, nullptr), rank_(rank) {}

  void ReportTestPartResult(const testing::TestPartResult& result) override {
    if (!result.failed()) return;
    failed_ = true;
    std::ostringstream text;
    text << "[rank " << rank_ << "] " << result << '\n';
    std::cerr << text.str();
  }
  bool failed() const { return failed_; }

 private:
  int rank_;
  std::atomic<bool> failed_ = false;
};

[[noreturn]] void be_rank(int rank, const std::function<void(int)>& body) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  RankReporter reporter(rank);
  try {
    body(rank);
  } catch (const std::exception& error) {
    ADD_FAILURE() << "uncaught exception: " << error.what();
  }
  std::fflush(nullptr);
  _exit(reporter.failed() ? 1 : 0);
}

void check_exit(int rank, int status) {
  if (WIFSIGNALED(status)) {
    ADD_FAILURE() << "rank " << rank << " was killed by signal " << WTERMSIG(status);
  } else if (WEXITSTATUS(status) != 0) {
    ADD_FAILURE() << "rank " << rank << " failed; its report is above";
  }
}

}  // namespace

void run_processes(int size, const std::function<void(int)>& body, const RanksOptions& options) {
  std::fflush(nullptr);
  std::map<int, pid_t> running;
  for (int rank = 0; rank < size; ++rank) {
    const pid_t pid = fork();
    if (pid == 0) be_rank(rank, body);
    EXPECT_GT(pid, 0) << "cannot fork rank " << rank;
    if (pid > 0) running[rank] = pid;
  }
  const auto doomed = [&](const auto& entry) { return std::ranges::count(options.doomed, entry.first) > 0; };
  const auto deadline = std::chrono::steady_clock::now() + options.deadline;
  while (!std::ranges::all_of(running, doomed) && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    std::erase_if(running, [&](const auto& entry) {
      int status = 0;
      if (waitpid(entry.second, &status, WNOHANG) != entry.second) return false;
      if (!doomed(entry)) check_exit(entry.first, status);
      return true;
    });
  }
  for (const auto& entry : running) {
    EXPECT_TRUE(doomed(entry)) << "rank " << entry.first << " was still running at the deadline";
    kill(entry.second, SIGKILL);
    waitpid(entry.second, nullptr, 0);
  }
}

void run_ranks(int size, const std::function<void(const Group&)>& body, const RanksOptions& options) {
  std::string directory = std::filesystem::temp_directory_path() / "shoal-test-XXXXXX";
  ASSERT_NE(mkdtemp(directory.data()), nullptr);
  const auto join_and_run = [&](int rank) {
    InitOptions init_options = options.init;
    auto& timeout = init_options.comm.group.timeout;
    timeout = std::min(timeout, std::chrono::milliseconds(options.deadline) / 2);
    if (!options.hosts.empty()) init_options.comm.host = "host" + std::to_string(options.hosts.at(rank));
    body(init(c10::make_intrusive<c10d::FileStore>(directory + "/store", size), rank, size, init_options));
  };
  run_processes(size, join_and_run, options);
  std::filesystem::remove_all(directory);
}

}  // namespace shoal::test
