#pragma once

#include <poll.h>

#include <array>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "comm/net/messages.hpp"
#include "comm/os/socket.hpp"

namespace shoal::comm {

/// A connection that carries Messages and never blocks. What is sent before it has a socket waits for one.
class ControlLink {
 public:
  explicit ControlLink(int group_size) : parser_(group_size) {}

  /// `greeting` goes out ahead of everything else.
  void attach(Descriptor socket, std::string_view greeting = {}) {
    socket_ = std::move(socket);
    outbox_.insert(0, greeting);
    flush();
  }

  void send(std::string_view encoded) {
    outbox_ += encoded;
    flush();
  }

  /// A failure to write is left for receive() to find, after whatever the other side said last.
  void flush() {
    if (!socket_ || outbox_.empty()) return;
    outbox_.erase(0, send_some(socket_, outbox_.data(), outbox_.size()).value_or(outbox_.size()));
  }

  /// Appends what has arrived. Returns false once the connection has ended or has carried something malformed.
  bool receive(std::vector<Message>& messages) {
    std::array<char, 16384> buffer;  // NOLINT(cppcoreguidelines-pro-type-member-init)
    for (int reads = 0; socket_ && reads < 64; ++reads) {
      const auto received = receive_some(socket_, buffer.data(), buffer.size());
      if (received == 0) break;
      if (!received || !parser_.feed({buffer.data(), *received}, messages)) return false;
    }
    return true;
  }

  const Descriptor& socket() const { return socket_; }
  bool has_unsent() const { return !outbox_.empty(); }
  pollfd to_poll() const { return {socket_.get(), static_cast<short>(has_unsent() ? POLLIN | POLLOUT : POLLIN), 0}; }

 private:
  Descriptor socket_;
  MessageParser parser_;
  std::string outbox_;
};

}  // namespace shoal::comm
