#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include "comm/os/process.hpp"

namespace shoal::backend {

/// Runs jobs one after another, on threads that start on first need. They share in owning this, because a job may drop
/// the last reference to the group.
class JobQueue : public std::enable_shared_from_this<JobQueue> {
 public:
  enum class Order : std::uint8_t {
    Strict,
    Overtaking,  ///< A job that takes long is overtaken: it may be waiting for a future that only a later one
                 ///< completes.
  };

  explicit JobQueue(Order order) : order_(order) {}

  /// A job must not throw. An urgent one starts at once, beside the others, and needs Order::Overtaking.
  void push(std::function<void()> job, bool urgent = false);
  /// For Order::Strict. Each job has its own deadline, which bounds this wait.
  void wait_for_earlier_jobs();
  /// Ends the threads after the jobs, and waits for that unless a job calls it.
  void stop();

  /// Gives the job on this thread, if there is one, longer before it is overtaken.
  static void extend_turn();

 private:
  using Clock = std::chrono::steady_clock;

  void serve();
  void keep_a_thread_free();

  const Order order_;
  /// A forked child has no thread to wait for, and the thread's share keeps this alive.
  const comm::OwnerProcess owner_process_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> jobs_;
  std::deque<std::function<void()>> urgent_jobs_;
  std::uint64_t pushed_ = 0;
  std::uint64_t finished_ = 0;
  std::uint64_t turn_ = 0;
  Clock::time_point turn_ends_;
  int threads_ = 0;
  int free_threads_ = 0;
  bool stopping_ = false;
};

}  // namespace shoal::backend
