#pragma once

#include <condition_variable>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "comm/net/messaging/tombstones.hpp"
#include "comm/net/roster.hpp"

namespace shoal::comm {

/// Passes memory files between the ranks of a host. A file in transit is held by the kernel, so its sender may leave.
class Attachments {
 public:
  /// `peer` is the other end: the receiver when sending, and the sender when taking.
  struct Tag {
    int peer;
    std::uint64_t context;
    std::uint64_t key;
    auto operator<=>(const Tag&) const = default;
  };

  explicit Attachments(const Roster& roster) : roster_(roster) {}

  /// Returns false if the peer is busy or gone. Then try again, until the group's failure says which it was.
  bool try_send(const Tag& tag, const Descriptor& file) const {
    const Descriptor socket = dial_local(roster_.local_name_of(tag.peer));
    const std::string hello = roster_.hello(tag.peer, Purpose::Attachment, tag.context, tag.key);
    return socket && send_some(socket, hello.data(), hello.size(), &file) == hello.size();
  }

  void arrive(const Tag& tag, Descriptor file) {
    const std::lock_guard lock(mutex_);
    if (!forgotten_.contains(tag.context)) arrived_[tag] = std::move(file);
    changed_.notify_all();
  }

  /// Gives nothing if the attachment has not come within `limit`, and an empty descriptor if it came with no file.
  std::optional<Descriptor> take(const Tag& tag, Milliseconds limit) {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, limit, [&] { return arrived_.contains(tag); })) return std::nullopt;
    return std::move(arrived_.extract(tag).mapped());
  }

  /// Closes the files that a group never took, and any that still come for it.
  void forget(std::uint64_t context) {
    const std::lock_guard lock(mutex_);
    forgotten_.add(context);
    std::erase_if(arrived_, [&](const auto& entry) { return entry.first.context == context; });
  }

 private:
  const Roster& roster_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<Tag, Descriptor> arrived_;
  Tombstones forgotten_;
};

}  // namespace shoal::comm
