#include "comm/group/call_queue.hpp"

#include <sched.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace shoal::comm {

namespace {

thread_local const CallQueue* blocked_in = nullptr;

class Blocked {
 public:
  explicit Blocked(const CallQueue* queue) : outer_(std::exchange(blocked_in, queue)) {}
  ~Blocked() { blocked_in = outer_; }
  Blocked(const Blocked&) = delete;
  Blocked& operator=(const Blocked&) = delete;

 private:
  const CallQueue* outer_;
};

// Above this a wake-up is a small part of a call, and the call may well be meant to overlap computation.
constexpr std::size_t kMostBytesToDozeOn = std::size_t{1} << 20;

bool is_small(const CallPlan& plan) {
  return std::max(bytes_in(plan.inputs.all()), bytes_in(plan.outputs.all())) <= kMostBytesToDozeOn;
}

// The new call would wait for its turn behind the one that this thread has yet to return to.
void refuse_reentry(const CallQueue* queue) {
  if (blocked_in != queue) return;
  throw std::logic_error(
      "a signal handler cannot issue a collective while it interrupts one of the same group; let it set a flag "
      "instead");
}

}  // namespace

std::shared_ptr<Mapping> CallQueue::run(CallPlan& plan, Milliseconds timeout) {
  refuse_reentry(this);
  const Blocked blocked(this);
  std::unique_lock lock(mutex_);
  if (runner_ == std::this_thread::get_id()) {
    throw std::logic_error("a completion cannot make a blocking call on its own group; start the call instead");
  }
  plan.signature.number = issued() + 1;
  health_.note_issued(plan.signature.number);
  if (dozing_ && first_is_due()) work_changed_.notify_one();
  // The calls ahead have deadlines of their own, and all end at once if an interrupt fails the group.
  while (turn_ != plan.signature.number) {
    if (turn_changed_.wait_for(lock, kNap) == std::cv_status::no_timeout) continue;
    lock.unlock();
    health_.while_blocked();
    lock.lock();
  }
  lock.unlock();

  struct Turn {
    CallQueue& queue;
    ~Turn() { queue.end_turn(); }
  } const turn{*this};
  try {
    return executor_.execute(plan, timeout, true);
  } catch (const Error& error) {
    health_.note_raised(error);
    throw;
  }
}

void CallQueue::start(CallPlan plan, Milliseconds timeout, std::shared_ptr<Request::State> request) {
  refuse_reentry(this);
  std::unique_lock lock(mutex_);
  if (!closing_) thread_.ensure_running("shoal-progress", request->health, [this] { serve(); });
  plan.signature.number = issued() + 1;
  const bool may_lie = dozing_ && turn_ == plan.signature.number && is_small(plan);
  queue_.push_back({std::move(plan), timeout, std::move(request)});
  health_.note_issued(queue_.back().plan.signature.number);
  lock.unlock();
  if (!may_lie) work_changed_.notify_one();
}

// A call cannot be put down once it has begun, neither for a deadline nor for a signal handler that needs it to end. So
// a caller takes only a small one that all members have reached.
void CallQueue::progress(Request::State& request, Instant deadline) {
  Lock lock(mutex_);
  if (runner_ == std::this_thread::get_id()) {
    throw std::logic_error("this thread is in the middle of a call on the group, so it cannot wait for the group");
  }
  if (deadline != Instant::max() || executor_.topology().hosts() > 1) return;
  if (request.is_fresh()) waits_are_prompt_ = true;
  const Instant last_try = Clock::now() + kDoze;
  while (first_is_due() && queue_.front().request.get() == &request && is_small(queue_.front().plan)) {
    if (executor_.meets_everyone_at(turn_)) return run_first(lock, true);
    if (Clock::now() > last_try) return;
    unlocked(lock, sched_yield);
  }
}

void CallQueue::note_wait(const Request::State& /*request*/, bool /*timed*/) {
  const std::lock_guard lock(mutex_);
  if (dozing_ && first_is_due()) work_changed_.notify_one();
}

void CallQueue::run_first(Lock& lock, bool on_callers_thread) {
  const Queued call = std::move(queue_.front());
  queue_.pop_front();
  runner_ = std::this_thread::get_id();
  lock.unlock();

  Outcome outcome;
  try {
    const Blocked blocked(this);
    executor_.execute(call.plan, call.timeout, on_callers_thread);
  } catch (const Error& error) {
    outcome.error = error;
  }
  call.request->finish(std::move(outcome));
  end_turn();
}

void CallQueue::end_turn() {
  const std::lock_guard lock(mutex_);
  runner_ = {};
  if (++turn_ > issued() && !closing_) return;
  turn_changed_.notify_all();
  work_changed_.notify_one();
}

void CallQueue::serve() {
  for (Lock lock(mutex_); !closing_ || !queue_.empty() || runner_ != std::thread::id();) {
    if (first_is_due()) {
      run_first(lock, false);
      lock.lock();
    } else if (std::exchange(waits_are_prompt_, false)) {
      dozing_ = true;
      work_changed_.wait_for(lock, kDoze);
      dozing_ = false;
    } else {
      work_changed_.wait(lock);
    }
  }
}

void CallQueue::close() {
  Lock lock(mutex_);
  closing_ = true;
  const bool in_completion = runner_ == std::this_thread::get_id();
  lock.unlock();
  work_changed_.notify_one();
  thread_.finish(!in_completion);
}

}  // namespace shoal::comm
