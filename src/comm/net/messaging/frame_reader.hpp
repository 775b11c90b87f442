#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "comm/net/messaging/mailroom.hpp"
#include "comm/os/unlocked.hpp"
#include "comm/transport/connection.hpp"

namespace shoal::comm {

/// Passes one peer's frames to the mailroom, in the order in which they were written. It never blocks.
///
/// Each frame names the stream of the next, so what comes early waits in the kernel. If both ranks dial at once there
/// are two main connections, and stream 0 is whichever speaks.
class FrameReader {
 public:
  void add_main(std::shared_ptr<Connection> connection) { mains_.push_back({std::move(connection)}); }
  /// For one that the peer cannot have written to.
  void drop_first_main() { mains_.erase(mains_.begin()); }
  std::size_t mains() const { return mains_.size(); }
  void add_stream(std::uint32_t stream, std::shared_ptr<Connection> connection);
  int connections() const;

  /// Does a bounded amount of work. `lock` guards the mailroom, and is released around each use of a connection.
  void read(int peer, Mailroom& mailroom, Lock& lock);
  void append_to(std::vector<pollfd>& descriptors) const;

  bool has_ended() const { return ended_; }
  bool is_forged() const { return forged_; }

  /// Reads and drops what has arrived. Closing with unread bytes would reset the connection and lose unsent ones.
  void drain();

 private:
  struct Inlet {
    std::shared_ptr<Connection> connection;
    bool ended = false;
    std::vector<std::byte> buffer;
    std::span<const std::byte> unparsed;
  };

  Inlet* current();
  std::size_t fill(Inlet& inlet, int peer, Mailroom& mailroom, Lock& lock);

  std::vector<Inlet> mains_;
  std::map<std::uint32_t, Inlet> streams_;
  std::uint32_t stream_ = 0;
  int speaking_ = -1;
  bool ended_ = false;
  bool forged_ = false;
};

}  // namespace shoal::comm
