#pragma once

#include <unistd.h>

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

namespace shoal::backend {

/// Runs jobs in order. Its thread shares in owning it, because a job may drop the last reference to the group.
class JobThread {
 public:
  static std::shared_ptr<JobThread> start();

  /// A job must not throw.
  void push(std::function<void()> job);
  /// Each job has its own deadline, which bounds this wait.
  void wait_for_earlier_jobs();
  /// Lets the queued jobs run, and ends the thread.
  void stop();

 private:
  bool can_wait() const;
  void serve();

  const pid_t process_ = getpid();
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> jobs_;
  std::uint64_t pushed_ = 0;
  std::uint64_t finished_ = 0;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace shoal::backend
