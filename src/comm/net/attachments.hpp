#pragma once

#include <condition_variable>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "comm/net/roster.hpp"

namespace shoal::comm {

/// Passes memory files between the ranks of a host. A file in transit is held by the kernel, so its sender may leave.
class Attachments {
 public:
  explicit Attachments(const Roster& roster) : roster_(roster) {}

  /// Returns false if the peer is busy or gone. Then try again, until the group's failure says which it was.
  bool try_send(int peer, std::uint64_t key, const Descriptor& file) const {
    const Descriptor socket = roster_.dial(peer);
    const std::string hello = roster_.hello(peer, Purpose::Attachment, key);
    return socket && send_some(socket, hello.data(), hello.size(), &file) == hello.size();
  }

  void arrive(int peer, std::uint64_t key, Descriptor file) {
    const std::lock_guard lock(mutex_);
    arrived_[{peer, key}] = std::move(file);
    changed_.notify_all();
  }

  /// Gives nothing if the attachment has not come within `limit`, and an empty descriptor if it came with no file.
  std::optional<Descriptor> take(int peer, std::uint64_t key, Milliseconds limit) {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, limit, [&] { return arrived_.contains({peer, key}); })) return std::nullopt;
    return std::move(arrived_.extract({peer, key}).mapped());
  }

 private:
  const Roster& roster_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::pair<int, std::uint64_t>, Descriptor> arrived_;
};

}  // namespace shoal::comm
