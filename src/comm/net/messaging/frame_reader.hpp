#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "comm/net/messaging/matcher.hpp"
#include "comm/os/unlocked.hpp"
#include "comm/transport/connection.hpp"

namespace shoal::comm {

/// Passes one peer's frames to the matcher, in the order in which they were written. It never blocks.
///
/// Each frame names the flow of the next, so what comes early waits in the kernel. If both ranks dial at once there
/// are two main connections, and flow 0 is whichever speaks.
class FrameReader {
 public:
  void add_main(std::shared_ptr<Connection> connection) { mains_.push_back({std::move(connection)}); }
  /// For one that the peer cannot have written to.
  void drop_first_main() { mains_.erase(mains_.begin()); }
  std::size_t mains() const { return mains_.size(); }
  void add_flow(std::uint32_t flow, std::shared_ptr<Connection> connection);
  int connections() const;

  /// Does a bounded amount of work. `lock` guards the matcher, and is released around each use of a connection.
  void read(int peer, Matcher& matcher, Lock& lock);
  void append_to(std::vector<pollfd>& descriptors) const;

  bool has_ended() const { return ended_; }
  bool is_forged() const { return forged_; }

  /// Reads and drops what has arrived. Closing with unread bytes would reset the connection and lose unsent ones.
  void drain();

 private:
  struct Input {
    std::shared_ptr<Connection> connection;
    bool ended = false;
    std::vector<std::byte> buffer;
    std::span<const std::byte> unparsed;
  };

  Input* current();
  std::size_t fill(Input& input, int peer, Matcher& matcher, Lock& lock);

  std::vector<Input> mains_;
  std::map<std::uint32_t, Input> flows_;
  std::uint32_t flow_ = 0;
  int speaking_ = -1;
  bool ended_ = false;
  bool forged_ = false;
};

}  // namespace shoal::comm
