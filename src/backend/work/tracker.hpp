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
#include <string>
#include <utility>
#include <vector>

#include "backend/runtime/job_queue.hpp"
#include "shoal/comm/request.hpp"

namespace shoal::backend {

/// What a group shares with its calls in flight: their count, the user's hooks, and the threads for the user's code.
///
/// Callbacks do not run on comm's progress thread. They may wait for Python's lock, as may dropping a tensor, and
/// some issue a further collective and wait for it.
class Tracker : public std::enable_shared_from_this<Tracker> {
 public:
  using CompletionHook = std::function<void(std::shared_ptr<c10d::WorkInfo>)>;

  explicit Tracker(std::string group_name) : group_name_(std::move(group_name)) {}
  /// The same on all ranks. It may be empty.
  const std::string& group_name() const { return group_name_; }

  /// Brackets something that wait_until_idle() waits for.
  void open();
  void close();
  bool idle();
  /// A send's timeout counts only while someone waits, as wait_until_idle() does.
  void add_send(comm::Request send);
  /// Every call has a deadline, which bounds this wait. Returns early if the thread is interrupted.
  void wait_until_idle();

  /// Waits for a collective. A signal handler that calls wait_until_idle() on top of it gets an error where it would
  /// hang: if this thread is itself carrying the collective out.
  static void wait_for_collective(const comm::Request& request);

  enum class Job : std::uint8_t {
    InOrder,       ///< After all earlier such jobs have ended.
    Futures,       ///< As in JobQueue::Order::Overtaking.
    UrgentFutures  ///< At once, for futures that a running job may be waiting for.
  };
  /// Runs `job` on a callback thread. They start on first need.
  void post(Job kind, std::function<void()> job);
  /// Whether this is a callback thread of any group.
  static bool on_callback_thread();
  /// Ends the callback threads after their jobs, and drops the hooks. Later jobs run where they are posted.
  void stop();

  void set_abort_hook(std::int64_t id, std::function<void()> hook);
  void erase_abort_hook(std::int64_t id);
  /// Runs the abort hooks, unless they have run since the last rearm_abort_hooks().
  void run_abort_hooks();
  void rearm_abort_hooks() { aborted_ = false; }

  void set_completion_hook(CompletionHook hook);
  bool has_completion_hook() const { return has_completion_hook_; }
  void run_completion_hook(const c10d::WorkInfo& info);

  bool in_forked_child() const { return !owner_process_.is_this_process(); }

 private:
  const std::string group_name_;
  const comm::OwnerProcess owner_process_;
  std::mutex mutex_;
  std::condition_variable became_idle_;
  std::int64_t open_ = 0;
  std::vector<comm::Request> sends_;
  const std::shared_ptr<JobQueue> in_order_ = std::make_shared<JobQueue>(JobQueue::Order::Strict);
  const std::shared_ptr<JobQueue> callbacks_ = std::make_shared<JobQueue>(JobQueue::Order::Overtaking);
  bool stopped_ = false;
  // Hooks are held by pointer because copying or dropping one takes Python's lock, which must not happen under ours.
  std::map<std::int64_t, std::shared_ptr<std::function<void()>>> abort_hooks_;
  std::shared_ptr<CompletionHook> completion_hook_;
  std::recursive_mutex aborting_;
  std::atomic<bool> aborted_ = false;
  std::atomic<bool> has_completion_hook_ = false;
};

}  // namespace shoal::backend
