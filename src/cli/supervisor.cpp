#include "cli/supervisor.hpp"

#include <sys/wait.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <iostream>
#include <map>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "cli/process_tree.hpp"
#include "cli/relay.hpp"
#include "cli/spawn.hpp"

namespace shoal::cli {
namespace {

/// Follows a job from its start until no rank is left.
class Watch {
 public:
  Watch(const std::vector<pid_t>& processes, double grace_seconds)
      : grace_(std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(grace_seconds))) {
    for (const pid_t process : processes) running_.emplace(process, static_cast<int>(running_.size()));
  }

  void run() {
    const sigset_t signals = supervised_signals();
    while (!running_.empty()) {
      siginfo_t info{};
      const timespec patience = time_left();
      const int signal = sigtimedwait(&signals, &info, &patience);
      if (signal == kFrontDied) {
        raise(kFrontDied);  // It stays pending, and ends this process once that has cleaned up.
        return;
      }
      if (signal == SIGCHLD) {
        // While one SIGCHLD is pending the kernel drops the next, so this one names the earliest death.
        reap(info.si_pid);
        while (reap(-1)) continue;
      } else if (signal > 0 && signal != SIGPIPE) {
        pass_on(signal);
      }
      if (deadline_ && Clock::now() >= *deadline_ && !escalate()) return;
    }
  }

  int exit_code() const { return exit_code_; }
  const std::string& report() const { return report_; }

 private:
  using Clock = std::chrono::steady_clock;
  /// After a failure the others get this long to notice it and print their own errors.
  static constexpr std::chrono::seconds kTimeToNotice{2};

  timespec time_left() const {
    const std::chrono::nanoseconds left =
        deadline_ ? std::max(*deadline_ - Clock::now(), Clock::duration::zero()) : std::chrono::hours(1);
    return {.tv_sec = left.count() / 1'000'000'000, .tv_nsec = left.count() % 1'000'000'000};
  }

  void note(const std::string& line) { report_ += "shoal run: " + line + "\n"; }

  bool reap(pid_t which) {
    int status = 0;
    const pid_t process = waitpid(which, &status, WNOHANG);
    if (process <= 0) return false;
    const auto ended = running_.extract(process);
    if (ended.empty() || status == 0) return true;
    const std::string rank = "rank " + std::to_string(ended.mapped());
    if (!told_to_end_) {
      note(exit_code_ == 0 ? rank + " failed first: it " + describe_status(status)
                           : "then " + rank + " " + describe_status(status));
    }
    if (exit_code_ == 0) exit_code_ = shell_code(status);
    if (!deadline_) deadline_ = Clock::now() + kTimeToNotice;
    return true;
  }

  /// Each rank leads a process group, which also holds what a wrapper script started.
  void send(int signal) const {
    for (const auto& [process, rank] : running_) kill(-process, signal);
  }

  void tell_to_end(int signal) {
    told_to_end_ = true;
    deadline_ = Clock::now() + grace_;
    send(signal);
    send(SIGCONT);
  }

  void pass_on(int signal) {
    if (signal == SIGUSR1 || signal == SIGUSR2 || signal == SIGCONT) {
      send(signal);
    } else if (signal == SIGTSTP) {
      send(SIGSTOP);  // The kernel drops SIGTSTP for a process group that has no shell above it.
    } else if (!told_to_end_) {
      note("passed signal " + std::to_string(signal) + " (" + strsignal(signal) + ") to the ranks");
      tell_to_end(signal);
    } else if (signal == SIGINT) {
      deadline_ = Clock::now();
    } else {
      send(signal);
    }
  }

  /// Takes the next step against ranks that outstay the deadline. False once only SIGKILL is left.
  bool escalate() {
    if (running_.empty()) return false;
    if (!told_to_end_) {
      note("stopped the other ranks");
      tell_to_end(SIGTERM);
      return true;
    }
    for (const auto& [process, rank] : running_) note("killed rank " + std::to_string(rank) + ", which did not end");
    if (exit_code_ == 0) exit_code_ = 128 + SIGKILL;
    return false;
  }

  Clock::duration grace_;
  std::map<pid_t, int> running_;
  std::optional<Clock::time_point> deadline_;
  bool told_to_end_ = false;
  int exit_code_ = 0;
  std::string report_;
};

}  // namespace

sigset_t supervised_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : kPassedSignals) sigaddset(&signals, signal);
  for (const int signal : {SIGCHLD, SIGPIPE, kFrontDied}) sigaddset(&signals, signal);
  return signals;
}

int supervise(const RunOptions& options) {
  adopt_orphans();
  const ReservedPort port;
  Relay relay;
  Watch watch(spawn_ranks(options, port.number(), relay), options.grace_seconds);
  {
    // Output has its own thread so that a reader who has stopped reading cannot keep the job alive.
    const std::jthread output([&relay] { relay.run(); });
    watch.run();
    kill_descendants();
    // Nothing is left to clean up, so from here a signal may simply end the wait for that reader.
    sigset_t ending;
    sigemptyset(&ending);
    for (const int signal : {SIGINT, SIGTERM}) sigaddset(&ending, signal);
    const timespec no_wait{};
    while (sigtimedwait(&ending, nullptr, &no_wait) > 0) continue;
    sigaddset(&ending, kFrontDied);
    pthread_sigmask(SIG_UNBLOCK, &ending, nullptr);
  }
  std::cerr << watch.report();
  return watch.exit_code();
}

}  // namespace shoal::cli
