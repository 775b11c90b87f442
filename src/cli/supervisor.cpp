#include "cli/supervisor.hpp"

#include <sys/signalfd.h>
#include <sys/wait.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <iostream>
#include <optional>
#include <string>
#include <thread>

#include "cli/process_tree.hpp"
#include "cli/relay.hpp"
#include "cli/workers.hpp"

namespace shoal::cli {
namespace {

/// Follows a job from its start until no rank is left.
class Supervisor {
 public:
  Supervisor(Workers& workers, double grace_seconds)
      : workers_(workers),
        grace_(std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(grace_seconds))) {}

  void run() {
    const sigset_t signals = supervised_signals();
    const Descriptor pending(checked(signalfd(-1, &signals, SFD_CLOEXEC), "cannot watch for signals"));
    while (workers_.is_at_work()) {
      workers_.wait(pending.get(), time_left());
      siginfo_t info{};
      const timespec no_wait{};
      const int signal = sigtimedwait(&signals, &info, &no_wait);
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
    if (const auto death = workers_.unanswered_death(); death && exit_code_ == 0) blame(death->first, death->second);
  }

  void give_up(const std::string& why) {
    note(why);
    exit_code_ = 1;
  }

  int exit_code() const { return exit_code_; }
  const std::string& report() const { return report_; }

 private:
  using Clock = std::chrono::steady_clock;
  /// After a failure the others get this long to notice it and print their own errors.
  static constexpr std::chrono::seconds kTimeToNotice{2};

  std::chrono::milliseconds time_left() const {
    const Clock::duration hour = std::chrono::hours(1);
    const Clock::duration left =
        deadline_ ? std::clamp(*deadline_ - Clock::now(), Clock::duration::zero(), hour) : hour;
    return std::chrono::ceil<std::chrono::milliseconds>(left);
  }

  void note(const std::string& line) { report_ += "shoal run: " + line + "\n"; }

  bool reap(pid_t which) {
    int status = 0;
    const pid_t process = waitpid(which, &status, WNOHANG);
    if (process <= 0) return false;
    if (const std::optional<std::string> name = workers_.on_exit(process, status)) blame(*name, status);
    return true;
  }

  void blame(const std::string& rank, int status) {
    workers_.stop(rank + " " + describe_status(status));
    if (!told_to_end_) {
      note(exit_code_ == 0 ? rank + " failed first: it " + describe_status(status)
                           : "then " + rank + " " + describe_status(status));
    }
    if (exit_code_ == 0) exit_code_ = status == 0 ? 1 : shell_code(status);
    if (!deadline_) deadline_ = Clock::now() + kTimeToNotice;
  }

  void send(int signal) const { workers_.signal(signal); }

  void tell_to_end(int signal) {
    told_to_end_ = true;
    workers_.stop("the launcher is ending the job");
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
    if (!workers_.is_at_work()) return false;
    if (!told_to_end_) {
      note("stopped the other ranks");
      tell_to_end(SIGTERM);
      return true;
    }
    for (const std::string& rank : workers_.names_of_ranks()) note("killed " + rank + ", which did not end");
    if (exit_code_ == 0) exit_code_ = 128 + SIGKILL;
    return false;
  }

  Workers& workers_;
  Clock::duration grace_;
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
  Relay relay;
  Workers workers(options, relay);
  Supervisor supervisor(workers, options.grace_seconds);
  {
    // Output has its own thread so that a reader who has stopped reading cannot keep the job alive.
    const std::jthread output([&relay] { relay.run(); });
    try {
      supervisor.run();
    } catch (const std::exception& error) {
      supervisor.give_up(error.what());
    }
    kill_descendants();
    relay.close();
    // Nothing is left to clean up, so from here a signal may simply end the wait for that reader.
    sigset_t ending;
    sigemptyset(&ending);
    for (const int signal : {SIGINT, SIGTERM}) sigaddset(&ending, signal);
    const timespec no_wait{};
    while (sigtimedwait(&ending, nullptr, &no_wait) > 0) continue;
    sigaddset(&ending, kFrontDied);
    pthread_sigmask(SIG_UNBLOCK, &ending, nullptr);
  }
  std::cerr << supervisor.report();
  return supervisor.exit_code();
}

}  // namespace shoal::cli
