#pragma once

#include <array>
#include <utility>

#include "comm/transport/connection.hpp"

namespace shoal::comm {

/// A connection for short messages, which keeps what cannot be written yet, also before it is attached. It never
/// blocks.
class BufferedConnection {
 public:
  /// `greeting` goes out ahead of everything else.
  void attach(std::unique_ptr<Connection> connection, std::string_view greeting = {}) {
    connection_ = std::move(connection);
    unsent_.insert(0, greeting);
    flush();
  }

  /// Both return false if a write fails, and drop what is unsent. What the other side said last can still be received.
  bool send(std::string_view bytes) {
    unsent_ += bytes;
    return flush();
  }

  bool flush() {
    if (!connection_) return true;
    const auto sent = unsent_.empty() ? 0 : write_some(*connection_, unsent_);
    unsent_.erase(0, sent.value_or(unsent_.size()));
    return connection_->flush() && sent.has_value();
  }

  /// Appends a bounded amount of what has arrived. Returns false once the connection has ended.
  bool receive(std::string& bytes) {
    std::array<char, 16384> buffer;  // NOLINT(cppcoreguidelines-pro-type-member-init)
    for (int reads = 0; connection_ && reads < 64; ++reads) {
      const auto received = read_some(*connection_, buffer.data(), buffer.size());
      if (received.value_or(0) == 0) return received.has_value();
      bytes.append(buffer.data(), *received);
    }
    return true;
  }

  bool is_attached() const { return connection_ != nullptr; }
  bool is_forged() const { return connection_ && connection_->is_forged(); }
  bool has_unsent() const { return !unsent_.empty() || (connection_ && connection_->held() > 0); }
  /// For one that is attached.
  const Connection& connection() const { return *connection_; }
  pollfd to_poll(bool reading = true) const {
    return connection_ ? connection_->to_poll(reading, !unsent_.empty()) : pollfd{-1, 0, 0};
  }

 private:
  std::unique_ptr<Connection> connection_;
  std::string unsent_;
};

}  // namespace shoal::comm
