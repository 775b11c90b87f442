#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "comm/faults/health.hpp"
#include "comm/group/progress_thread.hpp"
#include "comm/group/request_state.hpp"
#include "comm/net/messaging/messenger.hpp"

namespace shoal::comm {

/// A send or a receive, with its arguments checked.
struct MessageCall {
  bool is_send = false;
  int member = Situation::kAnyone;
  int tag = 0;
  DataType type = DataType::Byte;
  Extent data;
  std::string label;
  Milliseconds timeout{};
  bool timed_from_start = false;
};

/// One group's sends and receives. Those that cannot end at once are seen through by a progress thread of their own,
/// so they neither wait for collectives nor hold them up. Its work grows with the peers, not with the idle messages.
class PointToPoint final : public ProgressEngine {
 public:
  PointToPoint(Messenger& messenger, Health& health) : messenger_(messenger), health_(health) {}

  void start(MessageCall call, const std::shared_ptr<Request::State>& request);
  void progress(Request::State& request, Instant deadline) override;
  void note_wait(const Request::State& request, bool timed) override;
  /// Waits for the sends, and cancels the receives.
  void close();

 private:
  struct Pending : Transfer {
    MessageCall call;
    std::shared_ptr<Request::State> request;
    Instant issued = Clock::now();
    std::optional<Instant> timed_since;
    Instant alarm;  // When to warn, and after that when to give up.
    bool warned = false;
  };
  using Messages = std::map<std::uint64_t, Pending>;

  struct Stall {
    std::uint64_t last_event = 0;
    Instant since;
  };

  // These two need the mutex.
  void start_clock(std::uint64_t number, Pending& pending);
  Messages::node_type remove(std::uint64_t number);

  void serve();
  void doze();
  // These need `driver_`.
  std::uint64_t drive();
  void finish_ended();
  bool time_the_sends();
  void cancel(const Error& error, const std::function<bool(const MessageCall&)>& is_meant);
  void watch_peers();
  void watch_clocks();
  Error current_failure();
  Outcome outcome_of(const Pending& pending);
  int member_of(int peer) const;
  std::string describe(const MessageCall& call) const;

  Messenger& messenger_;
  Health& health_;

  // Once start() has returned, only the holder of `driver_` removes a message, so it may use one without the mutex.
  std::mutex mutex_;
  std::optional<CompletionQueue> queue_;
  Messages messages_;
  std::uint64_t issued_ = 0;
  std::set<std::uint64_t> waited_for_;
  std::set<std::pair<Instant, std::uint64_t>> alarms_;
  bool closing_ = false;

  std::atomic<bool> waits_are_prompt_ = false;
  std::atomic<bool> dozing_ = false;  // Set under the mutex.

  // The thread holds it unless it dozes. It is taken before the mutex, and guards the rest.
  std::mutex driver_;
  std::vector<Transfer*> just_ended_;
  std::vector<Transfer*> ended_;
  std::vector<Messenger::Progress> survey_;
  std::map<int, Stall> stalls_;

  ProgressThread thread_;
};

}  // namespace shoal::comm
