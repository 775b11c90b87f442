#pragma once

#include <sys/types.h>

#include <cstdint>
#include <cstdio>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shoal/comm/error.hpp"
#include "shoal/survive/survive.hpp"
#include "survive/job/keeper_client.hpp"

namespace shoal::survival {

/// What Python does in its own way. Any may be empty.
struct Hooks {
  /// Ends calls on other backends than Shoal's. It is called on another thread, and repeatedly.
  std::function<void()> abort_groups;
  std::function<void()> destroy_groups;
  std::function<pid_t()> fork;
  std::function<void(const std::string& name, const std::string& value)> set_variable;
};

/// How a run of the function ended, if it threw.
struct Failure {
  /// Nothing unless the error came from a group or a store.
  std::optional<comm::ErrorKind> kind;
  std::string message;

  std::string summary() const { return message.substr(0, std::min<std::size_t>(message.find('\n'), 200)); }
};

enum class Action : std::uint8_t {
  Run,        ///< Run the function, or run it again.
  Done,       ///< All ranks have finished it.
  Rethrow,    ///< The job ends with the error.
  Dismissed,  ///< The job has no use for this process.
};

/// What a Job shares with its Recovery.
struct Session {
  // Of the function that survives, while the program is inside one.
  bool is_inside = false;
  SurviveOptions options;
  Hooks hooks;
  Progress progress;

  /// Its `what` is empty once the recovery has been reported.
  Loss loss;
  /// By the state's key. A record may have tensors in it.
  std::map<std::string, std::vector<std::shared_ptr<void>>> retained;
};

/// What follows a fault, which depends on the launcher. This class is for a process that has none, and is alone.
class Recovery {
 public:
  virtual ~Recovery() = default;

  /// As in Job.
  virtual Action begin() { return Action::Run; }
  virtual Action fail(const Failure& /*failure*/) { return Action::Rethrow; }
  virtual Action finish() { return Action::Done; }
  virtual void end() {}
  virtual void watch(const c10::intrusive_ptr<c10d::Backend>& /*backend*/) {}
  /// From now until the next run, the function's groups will notice a death.
  virtual void note_groups_made() {}
  virtual void note_step() {}
  virtual void note_leaving(const std::vector<int>& /*ranks*/) {}

  /// Whether memory that is protected now could ever be restored. If so, there is a keeper.
  virtual bool can_restore() const { return false; }
  virtual KeeperClient* keeper() { return nullptr; }
};

/// Prints the line about a recovery, unless nothing was lost.
inline void report_recovery(const Loss& loss, const std::string& source, int ranks) {
  if (loss.what.empty()) return;
  std::fprintf(stderr, "shoal: %s; going on from %s on %d rank%s, after %.2f s\n", loss.what.c_str(), source.c_str(),
               ranks, ranks == 1 ? "" : "s", static_cast<double>(monotonic_now() - loss.since) / 1e9);
}

/// Finds out what launched this process, and joins its host's keeper. A spare may return in a fork of the process, and
/// gives null if it was never needed.
std::unique_ptr<Recovery> choose_recovery(Session& session);
/// Whether the launcher runs the whole program again after a fault, so that it needs no function that survives.
bool launcher_restarts_ranks();

}  // namespace shoal::survival
