#pragma once

#include <sys/types.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <string>

#include "survive/keeper/protocol.hpp"

namespace shoal::survival {

/// Connects to the keeper at `address`, and starts it if there is none. It then ends with the process `launcher`, or
/// with 0 when it has no clients.
Descriptor dial_or_start_keeper(const std::string& address, pid_t launcher);

/// A rank's or a spare's connection to its host's keeper. One thread may listen while another takes the messages.
class KeeperClient {
 public:
  /// With `dies_with_keeper`, listen() kills this process once the keeper has ended.
  KeeperClient(std::string address, Descriptor socket, const protocol::Hello& hello, bool dies_with_keeper = false);

  const std::string& address() const { return address_; }
  const protocol::Welcome& welcome() const { return welcome_; }

  void send(const protocol::Message& message) const { protocol::send(socket_, message); }
  /// Tells the keeper, and throws the error that the job cannot go on.
  [[noreturn]] void give_up(const std::string& why) const;

  /// Waits for a message, with a negative `timeout` for ever, and queues it too. The keeper's end comes as a Stop.
  std::optional<protocol::Message> listen(std::chrono::milliseconds timeout);
  /// For the thread that listens.
  bool has_ended() const { return has_ended_; }

  /// Waits for the next in the queue. A Stop stays there.
  protocol::Message take(bool wants_alarm);
  bool has_news();
  /// Why the keeper has stopped the job, if it has.
  std::optional<std::string> stop_reason();

 private:
  std::string address_;
  Descriptor socket_;
  protocol::Welcome welcome_;
  bool dies_with_keeper_;
  bool has_ended_ = false;

  std::mutex mutex_;
  std::condition_variable heard_;
  std::deque<protocol::Message> queue_;
};

}  // namespace shoal::survival
