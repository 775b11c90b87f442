#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "cli/cores.hpp"
#include "cli/posix.hpp"
#include "cli/relay.hpp"
#include "cli/run.hpp"
#include "comm/os/socket.hpp"

namespace shoal::cli {

/// Starts the processes of a job, each in a session of its own, with torchrun's environment and its share of the cores.
/// Make it while the launcher has one thread. The processes are killed when the thread that started them ends.
class Spawner {
 public:
  Spawner(const RunOptions& options, Relay& relay);

  /// A spare has no rank. `writer` is the process's number in the relay.
  pid_t start(std::optional<int> rank, std::int64_t writer);
  /// Gives all threads of a spare the cores of the rank that it replaces.
  void bind(pid_t process, int rank) const;

 private:
  const RunOptions& options_;
  Relay& relay_;
  comm::Address store_ = comm::local_address("", "");
  Descriptor reserved_port_ = comm::reserve_port(store_);
  std::vector<Core> cores_;
  std::optional<int> quota_;
};

}  // namespace shoal::cli
