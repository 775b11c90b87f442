#include "cli/process_tree.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <chrono>
#include <csignal>
#include <cstring>
#include <iostream>
#include <thread>

#include "cli/posix.hpp"
#include "comm/os/procfs.hpp"

namespace shoal::cli {

void adopt_orphans() { checked(prctl(PR_SET_CHILD_SUBREAPER, 1), "cannot become a subreaper"); }

std::set<pid_t> list_children() {
  std::set<pid_t> children;
  for (const pid_t process : comm::all_processes()) {
    if (const auto status = comm::status_of(process); status && status->parent == getpid()) children.insert(process);
  }
  return children;
}

void kill_descendants(const std::set<pid_t>& spared) {
  using namespace std::chrono_literals;
  const auto deadline = std::chrono::steady_clock::now() + 30s;
  // Each round's deaths hand the next generation to this process. A child's id stays its own until it is reaped.
  for (;; std::this_thread::sleep_for(2ms)) {
    std::set<pid_t> children = list_children();
    for (const pid_t child : spared) children.erase(child);
    if (children.empty()) return;
    if (std::chrono::steady_clock::now() > deadline) {
      std::cerr << "shoal run: process " << *children.begin() << " does not end on SIGKILL, and is left behind\n";
      return;
    }
    for (const pid_t child : children) {
      kill(child, SIGKILL);
      waitpid(child, nullptr, WNOHANG);
    }
  }
}

std::string describe_status(int status) {
  if (WIFEXITED(status)) return "exited with code " + std::to_string(WEXITSTATUS(status));
  return "was killed by signal " + std::to_string(WTERMSIG(status)) + " (" + strsignal(WTERMSIG(status)) + ")";
}

int shell_code(int status) { return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status); }

}  // namespace shoal::cli
