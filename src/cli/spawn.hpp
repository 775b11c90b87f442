#pragma once

#include <sys/types.h>

#include <vector>

#include "cli/posix.hpp"
#include "cli/relay.hpp"
#include "cli/run.hpp"

namespace shoal::cli {

/// A free loopback port. While this lives the kernel gives it to no one else, yet rank 0's store can listen on it.
class ReservedPort {
 public:
  ReservedPort();
  int number() const { return number_; }

 private:
  Descriptor socket_;
  int number_ = 0;
};

/// Starts each rank in a session of its own, with torchrun's environment and its share of the cores. Returns their
/// ids in rank order. The caller must have only one thread, and the ranks are killed when that thread ends.
std::vector<pid_t> spawn_ranks(const RunOptions& options, int port, Relay& relay);

}  // namespace shoal::cli
