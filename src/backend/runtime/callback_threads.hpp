#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

namespace shoal::backend {

/// Runs jobs one after another, except that one which takes long is overtaken: it may be waiting for a future that
/// only a later job completes. The threads share in owning this, because a job may drop the last reference to the
/// group.
class CallbackThreads : public std::enable_shared_from_this<CallbackThreads> {
 public:
  /// A job must not throw. An urgent one starts at once, beside the others.
  void push(std::function<void()> job, bool urgent);
  /// Ends the threads after the jobs, and waits for that unless a job calls it.
  void stop();

  /// Gives the job on this thread, if there is one, longer before it is overtaken.
  static void extend_turn();

 private:
  using Clock = std::chrono::steady_clock;

  void serve();
  void keep_a_thread_free();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> jobs_;
  std::deque<std::function<void()>> urgent_jobs_;
  std::uint64_t turn_ = 0;
  Clock::time_point turn_ends_;
  int threads_ = 0;
  int free_threads_ = 0;
  bool stopping_ = false;
};

}  // namespace shoal::backend
