#pragma once

#include <poll.h>

#include <array>
#include <cstring>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "comm/net/messaging/frames.hpp"
#include "comm/transport/connection.hpp"

/// The two ends of a connection that carries Replies. They do not share the messages' connection, where they would
/// wait behind payloads, and where one that reached a sender after its exit would reset the connection and destroy
/// the messages still on their way.
namespace shoal::comm {

class ReplyWriter {
 public:
  bool needs_connection() const { return !connection_ && !broken_; }
  void attach(std::unique_ptr<Connection> connection, const std::string& greeting) {
    connection_ = std::move(connection);
    unsent_.insert(0, greeting);
  }
  /// The peer is gone, and has no use for replies.
  void give_up() {
    broken_ = true;
    connection_ = nullptr;
    unsent_.clear();
  }

  void add(const Reply& reply) {
    if (!broken_) unsent_.append(reinterpret_cast<const char*>(&reply), sizeof reply);
  }

  /// Returns whether all has been written.
  bool flush() {
    if (!connection_) return broken_;
    const auto sent = unsent_.empty() ? 0 : write_some(*connection_, unsent_);
    unsent_.erase(0, sent.value_or(0));
    if (!sent || !connection_->flush()) give_up();
    return broken_ || (unsent_.empty() && connection_->held() == 0);
  }

  pollfd to_poll() const { return connection_ ? connection_->to_poll(false, true) : pollfd{-1, 0, 0}; }

 private:
  std::unique_ptr<Connection> connection_;
  std::string unsent_;
  bool broken_ = false;
};

class ReplyReader {
 public:
  void attach(std::unique_ptr<Connection> connection) { connection_ = std::move(connection); }

  /// Reads once, and gives the replies that this completes.
  std::vector<Reply> read() {
    if (!connection_) return {};
    std::array<char, 4096> buffer;  // NOLINT(cppcoreguidelines-pro-type-member-init)
    const auto received = read_some(*connection_, buffer.data(), buffer.size());
    forged_ = connection_->is_forged();
    if (!received) connection_ = nullptr;
    unparsed_.append(buffer.data(), received.value_or(0));
    std::vector<Reply> replies(unparsed_.size() / sizeof(Reply));
    unparsed_.erase(0, unparsed_.copy(reinterpret_cast<char*>(replies.data()), replies.size() * sizeof(Reply)));
    return replies;
  }

  pollfd to_poll() const { return connection_ ? connection_->to_poll(true, false) : pollfd{-1, 0, 0}; }
  bool is_forged() const { return forged_; }

 private:
  std::unique_ptr<Connection> connection_;
  std::string unparsed_;
  bool forged_ = false;
};

}  // namespace shoal::comm
