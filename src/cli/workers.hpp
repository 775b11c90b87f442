#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cli/relay.hpp"
#include "cli/run.hpp"
#include "cli/spawn.hpp"
#include "survive/keeper/keeper.hpp"

namespace shoal::cli {

/// The processes of a job, which are its ranks and its spares, and their keeper.
class Workers final : private survival::Launcher {
 public:
  /// Starts them.
  Workers(const RunOptions& options, Relay& relay);

  /// Serves the keeper until `other` can be read, or for at most `timeout`.
  void wait(int other, std::chrono::milliseconds timeout) { keeper_.serve(timeout, other); }
  /// Whether a rank is running, or a spare is about to take the place of one.
  bool is_at_work() const;

  /// Takes note of a process's end. If that fails the job, returns its name, such as "rank 2".
  std::optional<std::string> on_exit(pid_t process, int status);
  /// A death that was to be survived, in a job that then never finished: the rank's name and its status.
  std::optional<std::pair<std::string, int>> unanswered_death() const;
  /// From now on no death is survived.
  void stop(const std::string& why) { keeper_.stop(why); }
  /// Each process leads a process group, which also holds what a wrapper script started.
  void signal(int number) const;
  std::vector<std::string> names_of_ranks() const;

 private:
  struct Worker {
    std::int64_t writer = 0;
    /// Empty for a spare.
    std::optional<int> rank;
    /// The launcher started it, and not a spare's fork.
    bool was_started = true;
  };

  void start(std::optional<int> rank);
  bool has_spares() const override { return options_.spares > 0; }
  std::array<Descriptor, 2> open_output(std::int64_t fork_id) override;
  void adopt(pid_t forked, std::int64_t fork_id) override;
  void ranked(pid_t process, int member, int rank) override;

  const RunOptions& options_;
  Relay& relay_;
  Spawner spawner_;
  survival::Keeper keeper_;
  std::map<pid_t, Worker> running_;
  /// The keeper's fork ids count upwards from 1, and these downwards.
  std::int64_t last_writer_ = 0;
  std::optional<std::pair<std::string, int>> last_death_;
  int finished_before_death_ = 0;
};

}  // namespace shoal::cli
