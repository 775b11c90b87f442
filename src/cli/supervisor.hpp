#pragma once

#include <array>
#include <csignal>

#include "cli/run.hpp"

namespace shoal::cli {

/// The signals that reach the ranks when they are sent to the launcher.
inline constexpr std::array kPassedSignals{SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT};
/// Tells the supervisor that the launcher's front is gone.
inline constexpr int kFrontDied = SIGPWR;

/// All signals that supervise() reads. They must be blocked when it is called.
sigset_t supervised_signals();

/// Starts the ranks, waits for them, and ends every process that they leave. Returns the job's exit code.
int supervise(const RunOptions& options);

}  // namespace shoal::cli
