#pragma once

#include <poll.h>

#include <memory>
#include <vector>

#include "comm/net/messaging/frame_reader.hpp"
#include "comm/net/messaging/frame_writer.hpp"
#include "comm/transport/buffered_connection.hpp"

namespace shoal::comm {

/// All connections for messages to and from one peer. It dials on first need, and never blocks.
///
/// Its owner's lock guards it, but is released around each use of a connection. So the methods that take that lock, or
/// touch a connection, must be called by one thread at a time.
class DataLink {
 public:
  DataLink(const Roster& roster, const Settings& settings, int peer)
      : roster_(roster), peer_(peer), writer_(roster, settings, peer) {}

  // These need only the lock.
  /// Makes it this rank's task to dial, unless the peer has.
  void want_connection() { wanted_ = true; }
  void queue(Transfer& send) { writer_.queue(send); }
  void queue(const Reply& reply) { due_replies_.append(reinterpret_cast<const char*>(&reply), sizeof reply); }
  /// Whether the connection has ended, in either direction, as it does when the peer dies.
  bool is_broken() const { return failure_.empty() && (writer_.has_failed() || reader_.has_ended()); }
  /// The transport's reason, if it can no longer send. Empty until news of the peer's death has had time to come.
  std::string failure() const;

  /// Takes a connection that the peer made.
  void adopt(const Hello& hello, std::unique_ptr<Connection> connection);
  void withdraw(Transfer& send) { writer_.withdraw(send); }
  /// Each does a bounded amount of work. The second returns whether all replies have gone.
  void serve(Matcher& matcher, std::size_t busy_peers, Lock& lock);
  bool send_replies(Lock& lock);

  void append_to(std::vector<pollfd>& descriptors, bool reading) const;
  pollfd replies_to_poll() const { return replies_.to_poll(/*reading=*/false); }
  bool is_forged() const { return reader_.is_forged() || writer_.is_forged(); }
  int connections() const { return reader_.connections() + writer_.flows().further_connections(); }
  std::optional<int> find_silent_link(Milliseconds limit) { return writer_.flows().find_silent_link(limit); }
  void drain() { reader_.drain(); }

 private:
  const Roster& roster_;
  int peer_;
  bool wanted_ = false;
  bool dialled_ = false;
  std::string failure_;
  Instant failed_at_;
  FrameWriter writer_;
  FrameReader reader_;
  BufferedConnection replies_;
  bool peer_is_gone_ = false;  // So it has no use for replies.
  std::string due_replies_;
};

}  // namespace shoal::comm
