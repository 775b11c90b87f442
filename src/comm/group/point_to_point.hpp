#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "comm/faults/health.hpp"
#include "comm/group/progress_thread.hpp"
#include "comm/group/request_state.hpp"
#include "comm/net/messenger.hpp"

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
};

/// One group's sends and receives. Those that cannot end at once are seen through by a progress thread of their own,
/// so they neither wait for collectives nor hold them up.
class PointToPoint {
 public:
  PointToPoint(Messenger& messenger, Health& health) : messenger_(messenger), health_(health) {}

  void start(MessageCall call, std::shared_ptr<Request::State> request);
  /// Waits for the sends, and cancels the receives.
  void close();

 private:
  struct Pending {
    MessageCall call;
    std::shared_ptr<Request::State> request;
    Transfer transfer;
    Instant started = Clock::now();
    Instant stalled_since = started;
    std::uint64_t moved = 0;
    bool warned = false;
  };

  void serve();
  bool settle(Pending& pending, const std::function<void()>& action);
  void watch_over(Pending& pending, bool closing);
  Outcome outcome_of(const Pending& pending);
  std::string describe(const MessageCall& call) const;

  Messenger& messenger_;
  Health& health_;
  std::mutex mutex_;
  std::optional<Sleeper> sleeper_;
  std::list<Pending> handed_over_;
  bool closing_ = false;
  ProgressThread thread_;
};

}  // namespace shoal::comm
