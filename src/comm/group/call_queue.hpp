#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "comm/group/executor.hpp"
#include "comm/group/progress_thread.hpp"
#include "comm/group/request_state.hpp"
#include "comm/os/unlocked.hpp"

namespace shoal::comm {

/// Numbers a group's collectives as they are issued, and runs them in that order: a blocking one on its caller's
/// thread, and the others on the progress thread, or on their caller's if it comes to wait first.
class CallQueue final : public ProgressEngine {
 public:
  CallQueue(Executor& executor, Health& health) : executor_(executor), health_(health) {}

  std::shared_ptr<Mapping> run(CallPlan& plan, Milliseconds timeout);
  void start(CallPlan plan, Milliseconds timeout, std::shared_ptr<Request::State> request);
  void progress(Request::State& request, Instant deadline) override;
  void note_wait(const Request::State& request, bool timed) override;
  /// Waits for the queued calls.
  void close();

  std::uint64_t issued() const { return health_.history().issued(); }

 private:
  struct Queued {
    CallPlan plan;
    Milliseconds timeout;
    std::shared_ptr<Request::State> request;
  };

  bool first_is_due() const { return !queue_.empty() && queue_.front().plan.signature.number == turn_; }
  void run_first(Lock& lock, bool on_callers_thread);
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
  bool waits_are_prompt_ = false;
  bool dozing_ = false;
  std::thread::id runner_;  // Of the asynchronous call that has the turn.
  ProgressThread thread_;
};

}  // namespace shoal::comm
