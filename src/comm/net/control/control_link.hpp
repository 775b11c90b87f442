#pragma once

#include <string>
#include <vector>

#include "comm/net/messages.hpp"
#include "comm/transport/buffered_connection.hpp"

namespace shoal::comm {

/// A connection that carries Messages. A failure to write is left for receive() to find.
class ControlLink : public BufferedConnection {
 public:
  explicit ControlLink(int group_size) : group_size_(group_size) {}

  /// Appends what has arrived. Returns false once the connection has ended or has carried something malformed.
  bool receive(std::vector<Message>& messages) {
    const bool open = BufferedConnection::receive(unparsed_);
    return take_messages(unparsed_, group_size_, messages) && open;
  }

 private:
  int group_size_;
  std::string unparsed_;
};

}  // namespace shoal::comm
