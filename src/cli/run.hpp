#pragma once

#include <string>
#include <vector>

namespace shoal::cli {

struct RunOptions {
  int ranks = 1;
  /// Processes that wait in shoal.survive to take a lost rank's place.
  int spares = 0;
  std::vector<std::string> command;
  /// For SHOAL_REPLACE. If it is empty, the ranks inherit the launcher's.
  std::vector<std::string> replace;
  /// Leave the ranks free to run on every core.
  bool no_bind = false;
  /// How long ranks may take to end after a signal, before they are killed.
  double grace_seconds = 10;
};

/// Runs a job on this machine, and returns the exit code of the rank that failed first, or 0.
int run(const RunOptions& options);

}  // namespace shoal::cli
