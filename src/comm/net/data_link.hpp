#pragma once

#include <poll.h>

#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <vector>

#include "comm/net/mailroom.hpp"
#include "comm/net/transfer.hpp"
#include "comm/os/process.hpp"

namespace shoal::comm {

/// The bytes to and from one peer. It never blocks.
///
/// If both ranks dial at once there are two sockets. Each rank then writes to the one it had first, and reads from
/// whichever speaks.
class DataLink {
 public:
  /// `greeting` goes out first, and only on the first socket.
  void add_socket(Descriptor socket, std::string greeting = {});
  void mark_refused() { write_failed_ = refused_ = true; }
  bool needs_socket() const { return sockets_.empty() && !refused_; }
  int open_sockets() const;

  void queue(Transfer& send) { sends_.push_back(&send); }
  /// Keeps a copy of the rest of a frame that is partly sent, so the peer finds the next frame where it should be.
  void withdraw(Transfer& send);

  /// Each makes a bounded number of system calls.
  void write();
  void read(int peer, Mailroom& mailroom);

  void append_to(std::vector<pollfd>& descriptors, bool reading) const;
  /// Whether the connection has ended for that direction.
  bool is_broken(bool sending) const;

  /// Reads and drops what has arrived. Closing with unread bytes would reset the connection and lose unsent ones.
  void drain();

 private:
  bool read_socket(std::size_t index, int peer, Mailroom& mailroom);

  std::vector<Descriptor> sockets_;
  bool refused_ = false;
  bool write_failed_ = false;
  std::uint64_t bytes_read_ = 0;

  std::deque<Transfer*> sends_;
  std::string prefix_;          // Goes out before any more payload: a greeting, a header, a withdrawn frame's rest.
  std::size_t frame_left_ = 0;  // Payload of the first send whose header has been written or is in the prefix.
  bool in_frame_ = false;

  std::vector<std::byte> buffer_;
  std::span<const std::byte> unparsed_;
  int speaking_ = -1;
};

}  // namespace shoal::comm
