#include "cli/process_tree.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <chrono>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>
#include <thread>

#include "cli/posix.hpp"

namespace shoal::cli {

void adopt_orphans() { checked(prctl(PR_SET_CHILD_SUBREAPER, 1), "cannot become a subreaper"); }

std::set<pid_t> list_children() {
  std::set<pid_t> children;
  std::error_code no_proc;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", no_proc)) {
    pid_t process = 0;
    if (!(std::istringstream(entry.path().filename()) >> process)) continue;
    // The line reads "pid (name) state parent ...", and the name may hold any character.
    std::string line;
    std::getline(std::ifstream(entry.path() / "stat"), line, '\0');
    char state = 0;
    pid_t parent = 0;
    std::istringstream(line.substr(line.rfind(')') + 1)) >> state >> parent;
    if (parent == getpid()) children.insert(process);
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
