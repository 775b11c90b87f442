#pragma once

#include <poll.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "comm/net/mailroom.hpp"
#include "comm/net/reply_link.hpp"
#include "comm/net/send_queue.hpp"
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
  void add_reply_socket(Descriptor socket) { replies_.attach(std::move(socket)); }
  void mark_refused() { write_failed_ = refused_ = true; }
  /// Makes it this rank's task to dial, unless the peer has.
  void want_socket() { wanted_ = true; }
  bool needs_socket() const { return wanted_ && sockets_.empty() && !refused_; }
  int open_sockets() const;

  void queue(Transfer& send) { sends_.add(send); }
  /// Keeps a copy of the rest of a frame that is partly sent, so the peer finds the next frame where it should be.
  void withdraw(Transfer& send);

  /// Each makes a bounded number of system calls.
  void write();
  void read(int peer, Mailroom& mailroom);

  void append_to(std::vector<pollfd>& descriptors, bool reading) const;
  /// Whether the connection has ended, in either direction.
  bool is_broken() const;

  /// Reads and drops what has arrived. Closing with unread bytes would reset the connection and lose unsent ones.
  void drain();

 private:
  void write_frames();
  bool begin_frame();
  bool read_socket(std::size_t index, int peer, Mailroom& mailroom);

  std::vector<Descriptor> sockets_;
  bool wanted_ = false;
  bool refused_ = false;
  bool write_failed_ = false;
  std::uint64_t bytes_read_ = 0;

  SendQueue sends_;
  ReplyReader replies_;
  std::optional<SendQueue::Next> current_;
  std::string prefix_;          // Goes out before any more payload: a greeting, a header, a withdrawn frame's rest.
  std::size_t frame_left_ = 0;  // Payload of the current send whose header has been written or is in the prefix.
  bool in_frame_ = false;

  std::vector<std::byte> buffer_;
  std::span<const std::byte> unparsed_;
  int speaking_ = -1;
};

}  // namespace shoal::comm
