#include "survive/job/notice.hpp"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <optional>
#include <utility>

namespace shoal::survival {
namespace {

using namespace std::chrono_literals;

/// torchrun, Slurm and Kubernetes allow 30 s by default, and spot machines at most two minutes.
constexpr auto kLongestNotice = 120s;

std::atomic<bool> has_notice = false;
std::atomic<pid_t> noticing_process = 0;

void on_sigterm(int /*signal*/) {
  // A forked child, such as a loader's worker, has nothing to hand over.
  if (getpid() != noticing_process) Notice::leave();
  has_notice = true;
}

/// Unless the program has set another handler than `expected`.
void replace_handler(sighandler_t expected, sighandler_t handler) {
  struct sigaction action {};
  if (sigaction(SIGTERM, nullptr, &action) != 0 || action.sa_handler != expected) return;
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART | SA_NODEFER;
  sigaction(SIGTERM, &action, nullptr);
}

}  // namespace

Notice::Notice(std::function<bool()> has_failed)
    : watcher_([has_failed = std::move(has_failed)](const std::stop_token& stop) {
        std::mutex mutex;
        std::unique_lock lock(mutex);
        std::optional<std::chrono::steady_clock::time_point> deadline;
        for (std::condition_variable_any never;
             !never.wait_for(lock, stop, 50ms, [&] { return stop.stop_requested(); });) {
          if (!has_notice) continue;
          const auto now = std::chrono::steady_clock::now();
          if (has_failed() || now > *(deadline = deadline.value_or(now + kLongestNotice))) leave();
        }
      }) {
  noticing_process = getpid();
  replace_handler(SIG_DFL, on_sigterm);
}

Notice::~Notice() {
  // A forked child has no such thread to join.
  if (getpid() != noticing_process) {
    watcher_.detach();
    return;
  }
  replace_handler(on_sigterm, SIG_DFL);
  if (has_notice) leave();
}

bool Notice::has_come() { return has_notice; }

void Notice::leave() {
  replace_handler(on_sigterm, SIG_DFL);
  raise(SIGTERM);
  _exit(128 + SIGTERM);
}

}  // namespace shoal::survival
