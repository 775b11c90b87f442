#pragma once

#include <cstddef>
#include <cstdint>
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

  enum class Direction : std::uint8_t { Reading, Writing };

  /// Takes a connection that is open and from now on has one direction, and gives the one to use in its place. That is
  /// the same one if the system has no thread or descriptor left. Any thread may call it.
  std::shared_ptr<Connection> take_over(const std::shared_ptr<Connection>& connection, Direction direction);

  class Thread;

 private:
  std::size_t threads_;
  std::size_t ring_bytes_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Thread>> started_;
};

}  // namespace shoal::comm
