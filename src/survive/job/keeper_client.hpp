#pragma once

#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "survive/keeper/held_files.hpp"
#include "survive/keeper/protocol.hpp"

namespace shoal::survival {

/// Names ranks that live, and keep the others from leaving the function for longer than the job's timeout.
void report_busy(const std::vector<int>& ranks);

/// A rank's or a spare's connection to its host's keeper. One thread may listen while another takes the messages.
///
/// A wait for a keeper that has been silent for the job's timeout throws c10::DistBackendError.
class KeeperClient {
 public:
  /// For `shoal run`, which is the keeper. Once it has ended, listen() kills this process.
  KeeperClient(std::string address, Descriptor socket, protocol::Hello hello);
  /// Starts the keeper if there is none, and another whenever listen() finds that it has ended. A keeper ends with the
  /// process `launcher`, or with 0 when it has no clients.
  KeeperClient(std::string address, pid_t launcher, protocol::Hello hello);

  /// That of the first keeper.
  const protocol::Welcome& welcome() const { return welcome_; }
  /// What it holds is handed to every later keeper too.
  std::shared_ptr<HeldFilesClient> held_files(const std::string& name);

  void send(const protocol::Message& message);
  /// Tells the keeper, and throws the error that the job cannot go on.
  [[noreturn]] void give_up(const std::string& why);
  /// `neighbours` are the members of this host that go on.
  void take_rank(int rank, std::vector<int> neighbours);

  /// Waits for a message, with a negative `timeout` for ever, and queues it too. The end of a keeper that cannot be
  /// replaced comes as a Stop.
  std::optional<protocol::Message> listen(std::chrono::milliseconds timeout);
  /// For the thread that listens.
  bool has_ended() const { return has_ended_; }

  /// Waits for the next in the queue. A Stop stays there.
  protocol::Message take(bool wants_alarm);
  bool has_news();
  /// Why the keeper has stopped the job, if it has.
  std::optional<std::string> stop_reason();

 private:
  /// Returns whether this process started it.
  bool dial_or_start();
  std::optional<protocol::Welcome> greet();
  bool replace_keeper();
  void await(const Descriptor& socket) const;
  void check_patience(std::chrono::milliseconds silence) const;

  std::string address_;
  std::optional<pid_t> launcher_;
  protocol::Hello hello_;
  protocol::Welcome welcome_;
  bool has_ended_ = false;
  std::atomic<int> rank_;
  std::atomic<pid_t> keeper_process_ = 0;

  std::mutex mutex_;
  /// Only the thread that listens replaces it.
  Descriptor socket_;
  std::condition_variable heard_;
  std::deque<protocol::Message> queue_;
  bool awaits_pong_ = false;

  // What a new keeper must be told.
  protocol::Resume resume_;
  std::optional<protocol::Message> unanswered_;
  std::vector<std::weak_ptr<HeldFilesClient>> held_files_;
};

}  // namespace shoal::survival
