#pragma once

#include <poll.h>

#include <array>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "comm/net/messages.hpp"
#include "comm/os/socket.hpp"
#include "comm/transport/connection.hpp"

namespace shoal::comm {

/// A connection that carries Messages and never blocks. What is sent before it is attached waits.
class ControlLink {
 public:
  explicit ControlLink(int group_size) : parser_(group_size) {}

  /// `greeting` goes out ahead of everything else.
  void attach(std::unique_ptr<Connection> connection, std::string_view greeting = {}) {
    connection_ = std::move(connection);
    outbox_.insert(0, greeting);
    flush();
  }

  void send(std::string_view encoded) {
    outbox_ += encoded;
    flush();
  }

  /// A failure to write is left for receive() to find, after whatever the other side said last.
  void flush() {
    if (!connection_) return;
    if (!outbox_.empty()) outbox_.erase(0, write_some(*connection_, outbox_).value_or(outbox_.size()));
    connection_->flush();
  }

  /// Appends what has arrived. Returns false once the connection has ended or has carried something malformed.
  bool receive(std::vector<Message>& messages) {
    std::array<char, 16384> buffer;  // NOLINT(cppcoreguidelines-pro-type-member-init)
    for (int reads = 0; connection_ && reads < 64; ++reads) {
      const auto received = read_some(*connection_, buffer.data(), buffer.size());
      if (received == 0) break;
      if (!received || !parser_.feed({buffer.data(), *received}, messages)) return false;
    }
    return true;
  }

  bool is_attached() const { return connection_ != nullptr; }
  bool is_forged() const { return connection_ && connection_->is_forged(); }
  bool has_unsent() const { return !outbox_.empty() || (connection_ && connection_->held() > 0); }
  /// For a link that is attached.
  const Connection& connection() const { return *connection_; }
  pollfd to_poll(bool reading = true) const {
    return connection_ ? connection_->to_poll(reading, !outbox_.empty()) : pollfd{-1, 0, 0};
  }

 private:
  std::unique_ptr<Connection> connection_;
  MessageParser parser_;
  std::string outbox_;
};

}  // namespace shoal::comm
