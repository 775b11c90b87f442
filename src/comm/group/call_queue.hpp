#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>

#include "comm/group/executor.hpp"
#include "comm/group/progress_thread.hpp"
#include "comm/group/request_state.hpp"

namespace shoal::comm {

/// Numbers a group's collectives as they are issued, and runs them in that order: a blocking one on its caller's
/// thread, and the others on the progress thread.
class CallQueue {
 public:
  CallQueue(Executor& executor, Health& health) : executor_(executor), health_(health) {}

  std::shared_ptr<Mapping> run(CallPlan& plan, Milliseconds timeout);
  void start(CallPlan plan, Milliseconds timeout, std::shared_ptr<Request::State> request);
  /// Waits for the queued calls.
  void close();

  std::uint64_t issued() const { return health_.history().issued(); }

 private:
  struct Queued {
    CallPlan plan;
    Milliseconds timeout;
    std::shared_ptr<Request::State> request;
  };

  void serve();
  void end_turn();

  Executor& executor_;
  Health& health_;
  std::mutex mutex_;
  std::condition_variable turn_changed_;
  std::condition_variable work_changed_;
  std::uint64_t turn_ = 1;
  std::deque<Queued> queue_;
  bool closing_ = false;
  ProgressThread thread_;
};

}  // namespace shoal::comm
