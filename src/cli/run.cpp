// A killed process cannot clean up, so the launcher is two processes that each clean up after the other's death:
// this front, which the user sees and signals, and its child the supervisor, which is the parent of the ranks.
#include "cli/run.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <atomic>
#include <csignal>
#include <exception>
#include <iostream>

#include "cli/posix.hpp"
#include "cli/process_tree.hpp"
#include "cli/supervisor.hpp"

namespace shoal::cli {
namespace {

std::atomic<pid_t> supervisor_id = 0;

void pass_to_supervisor(int signal) {
  const int saved = errno;
  kill(supervisor_id, signal);
  if (signal == SIGTSTP) raise(SIGSTOP);
  errno = saved;
}

[[noreturn]] void become_supervisor(const RunOptions& options, pid_t front) {
  int code = 1;
  try {
    // In a session of its own, it survives a SIGKILL of the front's whole process group.
    checked(setsid(), "cannot start a session");
    checked(prctl(PR_SET_PDEATHSIG, kFrontDied), "cannot watch the launcher");
    if (getppid() == front) code = supervise(options);
  } catch (const std::exception& error) {
    std::cerr << "shoal run: " << error.what() << '\n';
    kill_descendants();
  }
  _exit(code);
}

}  // namespace

int run(const RunOptions& options) {
  // A shell leaves children of its own here for redirections such as >(tee log).
  const std::set<pid_t> inherited = list_children();
  adopt_orphans();
  std::signal(SIGCHLD, SIG_DFL);

  const sigset_t handled = supervised_signals();
  sigprocmask(SIG_BLOCK, &handled, nullptr);
  const pid_t front = getpid();
  supervisor_id = checked(fork(), "cannot fork");
  if (supervisor_id == 0) become_supervisor(options, front);
  for (const int signal : kPassedSignals) {
    // What nohup or a shell has told the launcher to ignore is ignored by the whole job.
    if (std::signal(signal, pass_to_supervisor) == SIG_IGN) std::signal(signal, SIG_IGN);
  }
  sigprocmask(SIG_UNBLOCK, &handled, nullptr);

  int status = 0;
  while (waitpid(supervisor_id, &status, 0) < 0 && errno == EINTR) continue;
  sigprocmask(SIG_BLOCK, &handled, nullptr);
  if (WIFSIGNALED(status)) {
    kill_descendants(inherited);
    std::cerr << "shoal run: the ranks' supervisor " << describe_status(status) << ", so they were killed\n";
  }
  return shell_code(status);
}

}  // namespace shoal::cli
