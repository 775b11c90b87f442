#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/net/messaging/flows.hpp"
#include "comm/net/messaging/send_queue.hpp"
#include "comm/os/unlocked.hpp"
#include "comm/transport/buffered_connection.hpp"

namespace shoal::comm {

/// Cuts the sends to one peer into frames, and writes them to its flows. It never blocks.
class FrameWriter {
 public:
  FrameWriter(const Roster& roster, const Settings& settings, int peer) : flows_(roster, settings, peer) {}

  /// `greeting` goes out first. A connection can be replaced until it has taken a byte.
  void attach(std::shared_ptr<Connection> main, const std::string& greeting);
  void attach_replies(std::unique_ptr<Connection> connection) { replies_.attach(std::move(connection)); }
  const Flows& flows() const { return flows_; }
  Flows& flows() { return flows_; }

  void queue(Transfer& send) { sends_.add(send); }
  /// Keeps a copy of the rest of a frame that is partly sent, so the peer finds the next frame where it should be.
  void withdraw(Transfer& send);

  /// Does a bounded amount of work. `lock` guards the transfers, and is released around each use of a connection.
  void write(Lock& lock);
  void append_to(std::vector<pollfd>& descriptors) const;

  void fail() { failed_ = true; }
  bool has_failed() const { return failed_; }
  bool is_forged() const { return replies_.is_forged(); }

 private:
  /// A send whose bytes have all been taken, but some of which a transport still holds.
  struct Leaving {
    Transfer* send;
    Flows::Mark mark;
  };

  /// Returns whether any came.
  bool read_replies(Lock& lock);
  void write_frames(Lock& lock);
  bool begin_frame(Lock& lock);
  bool awaits_borrowed_frames() const;
  void end_sends();

  Flows flows_;
  SendQueue sends_;
  BufferedConnection replies_;
  std::string unparsed_replies_;
  bool replies_ended_ = false;
  std::optional<SendQueue::Next> current_;
  std::deque<Leaving> leaving_;
  std::string prefix_;          // Goes out before any more payload: a greeting, a header, a withdrawn frame's rest.
  std::size_t greeting_ = 0;    // How much of the first prefix is the greeting.
  std::size_t frame_left_ = 0;  // Payload of the current send whose header has been written or is in the prefix.
  std::uint32_t flow_ = 0;      // Of the prefix and the current frame.
  std::uint32_t next_flow_ = 0;
  bool in_frame_ = false;
  bool lending_ = false;
  bool failed_ = false;
};

}  // namespace shoal::comm
