#pragma once

#include <unistd.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "backend/runtime/job_thread.hpp"

namespace shoal::backend {

/// What a group shares with its calls in flight: their count, the user's hooks, and the thread for the user's code.
///
/// Callbacks do not run on comm's progress thread. They may wait for Python's lock, as may dropping a tensor, and
/// some issue a further collective and wait for it.
class Tracker : public std::enable_shared_from_this<Tracker> {
 public:
  using CompletionHook = std::function<void(std::shared_ptr<c10d::WorkInfo>)>;

  /// Brackets something that wait_until_idle() waits for.
  void open();
  void close();
  bool idle();
  /// Every call has a deadline, which bounds this wait. Returns early if the thread is interrupted.
  void wait_until_idle();

  /// Runs `job` on the callback thread, which starts on first need.
  void post(std::function<void()> job);
  /// The same on a thread of its own, for a job that a posted one may be waiting for.
  void run_aside(std::function<void()> job);
  /// Whether this is the callback thread of any group.
  static bool on_callback_thread();
  /// Ends the callback thread after its jobs, and drops the hooks. Later jobs run where they are posted.
  void stop();

  void set_abort_hook(std::int64_t id, std::function<void()> hook);
  void erase_abort_hook(std::int64_t id);
  /// Runs the abort hooks, unless they have run since the last rearm_abort_hooks().
  void run_abort_hooks();
  void rearm_abort_hooks() { aborted_ = false; }

  void set_completion_hook(CompletionHook hook);
  bool has_completion_hook() const { return has_completion_hook_; }
  void run_completion_hook(const c10d::WorkInfo& info);

  bool in_forked_child() const { return getpid() != process_; }

 private:
  /// Wraps a job that has been counted as open.
  std::function<void()> as_callback(std::function<void()> job);
  const pid_t process_ = getpid();
  std::mutex mutex_;
  std::condition_variable became_idle_;
  std::int64_t open_ = 0;
  std::shared_ptr<JobThread> callbacks_;
  bool stopped_ = false;
  // Hooks are held by pointer because copying or dropping one takes Python's lock, which must not happen under ours.
  std::map<std::int64_t, std::shared_ptr<std::function<void()>>> abort_hooks_;
  std::shared_ptr<CompletionHook> completion_hook_;
  std::recursive_mutex aborting_;
  std::atomic<bool> aborted_ = false;
  std::atomic<bool> has_completion_hook_ = false;
};

}  // namespace shoal::backend
