#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

#include "comm/transport/connection.hpp"

namespace shoal::comm {

/// Threads that do the work of connections, which is mostly encrypting and system calls, on cores that the caller does
/// not use. The caller only copies to or from a ring, so no helper ever touches its memory.
///
/// A thread starts with its first connection. Beyond their number, connections share them.
class Helpers {
 public:
  static constexpr std::size_t kRingBytes = std::size_t{512} << 10;

  explicit Helpers(int threads, std::size_t ring_bytes = kRingBytes) : threads_(threads), ring_bytes_(ring_bytes) {}

  /// Each takes a connection that is open and from now on only writes, or only reads, and gives the one to use in its
  /// place. That is the same one if the system has no thread or descriptor left. Any thread may call them.
  std::shared_ptr<Connection> write_behind(const std::shared_ptr<Connection>& connection);
  std::shared_ptr<Connection> read_ahead(const std::shared_ptr<Connection>& connection);

  class Thread;

 private:
  std::shared_ptr<Connection> help(const std::shared_ptr<Connection>& connection, bool writes);

  std::size_t threads_;
  std::size_t ring_bytes_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Thread>> started_;
};

}  // namespace shoal::comm
