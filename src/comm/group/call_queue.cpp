#include "comm/group/call_queue.hpp"

#include <stdexcept>
#include <utility>

namespace shoal::comm {

namespace {

thread_local const CallQueue* blocked_in = nullptr;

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
  struct Blocked {
    const CallQueue* outer;
    ~Blocked() { blocked_in = outer; }
  } const blocked{std::exchange(blocked_in, this)};
  std::unique_lock lock(mutex_);
  if (turn_ != issued() + 1 && thread_.is_current()) {
    throw std::logic_error("a completion cannot make a blocking call on its own group; start the call instead");
  }
  plan.signature.number = issued() + 1;
  health_.note_issued(plan.signature.number);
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
  queue_.push_back({std::move(plan), timeout, std::move(request)});
  health_.note_issued(queue_.back().plan.signature.number);
  lock.unlock();
  work_changed_.notify_one();
}

void CallQueue::end_turn() {
  const std::lock_guard lock(mutex_);
  if (++turn_ > issued()) return;
  turn_changed_.notify_all();
  work_changed_.notify_one();
}

void CallQueue::serve() {
  while (true) {
    std::unique_lock lock(mutex_);
    work_changed_.wait(lock,
                       [this] { return queue_.empty() ? closing_ : queue_.front().plan.signature.number == turn_; });
    if (queue_.empty()) return;
    const Queued call = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();

    Outcome outcome;
    try {
      executor_.execute(call.plan, call.timeout, false);
    } catch (const Error& error) {
      outcome.error = error;
    }
    call.request->finish(std::move(outcome));
    end_turn();
  }
}

void CallQueue::close() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  work_changed_.notify_one();
  thread_.finish();
}

}  // namespace shoal::comm
