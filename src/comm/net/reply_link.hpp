#pragma once

#include <poll.h>

#include <array>
#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "comm/net/frames.hpp"
#include "comm/os/socket.hpp"

/// The two ends of a connection that carries Replies. They do not share the messages' connection, where they would
/// wait behind payloads, and where one that reached a sender after its exit would reset the connection and destroy
/// the messages still on their way.
namespace shoal::comm {

class ReplyWriter {
 public:
  bool needs_socket() const { return !socket_ && !broken_; }
  void attach(Descriptor socket, const std::string& greeting) {
    socket_ = std::move(socket);
    unsent_.insert(0, greeting);
  }
  /// The peer is gone, and has no use for replies.
  void give_up() {
    broken_ = true;
    socket_ = {};
    unsent_.clear();
  }

  void add(const Reply& reply) {
    if (!broken_) unsent_.append(reinterpret_cast<const char*>(&reply), sizeof reply);
  }

  /// Returns whether all has been written.
  bool flush() {
    if (!socket_) return broken_;
    const auto sent = send_some(socket_, unsent_.data(), unsent_.size());
    unsent_.erase(0, sent.value_or(0));
    if (!sent) give_up();
    return unsent_.empty();
  }

  pollfd to_poll() const { return {socket_.get(), POLLOUT, 0}; }

 private:
  Descriptor socket_;
  std::string unsent_;
  bool broken_ = false;
};

class ReplyReader {
 public:
  void attach(Descriptor socket) { socket_ = std::move(socket); }

  /// Makes one system call, and passes each whole reply to `visit`. Returns whether bytes came.
  template <class Visit>
  bool read(Visit visit) {
    if (!socket_) return false;
    std::array<char, 4096> buffer;  // NOLINT(cppcoreguidelines-pro-type-member-init)
    const auto received = receive_some(socket_, buffer.data(), buffer.size());
    if (!received) socket_ = {};
    unparsed_.append(buffer.data(), received.value_or(0));
    std::size_t at = 0;
    for (Reply reply; unparsed_.size() - at >= sizeof reply; at += sizeof reply) {
      std::memcpy(&reply, &unparsed_[at], sizeof reply);
      visit(reply);
    }
    unparsed_.erase(0, at);
    return received.value_or(0) > 0;
  }

  pollfd to_poll() const { return {socket_.get(), POLLIN, 0}; }

 private:
  Descriptor socket_;
  std::string unparsed_;
};

}  // namespace shoal::comm
