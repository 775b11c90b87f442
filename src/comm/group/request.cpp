#include <sched.h>

#include <algorithm>

#include "comm/faults/watch.hpp"
#include "comm/group/request_state.hpp"

namespace shoal::comm {

void Request::State::finish(Outcome result) {
  outcome = std::move(result);
  if (completion) std::exchange(completion, nullptr)(outcome);
  const std::lock_guard lock(mutex);
  done.store(true, std::memory_order_release);
  changed.notify_all();
}

bool Request::done() const { return state_->done.load(std::memory_order_acquire); }

// The call has its own deadline.
void Request::wait() const { wait_for(Milliseconds::max()); }

bool Request::wait_for(Milliseconds backoff) const {
  const Instant start = Clock::now();
  const Instant deadline = start + bounded(backoff);
  // A short call is over sooner than this thread could sleep and be woken.
  while (!done() && Clock::now() < std::min(deadline, start + std::chrono::microseconds(100))) sched_yield();
  while (!done()) {
    std::unique_lock lock(state_->mutex);
    if (state_->changed.wait_until(lock, std::min(deadline, Clock::now() + kNap), [this] { return done(); })) break;
    lock.unlock();
    if (Clock::now() >= deadline) return false;
    // The call still owns its buffers, so an interrupt fails the group and the wait goes on until the call notices.
    if (const std::shared_ptr<Health> health = state_->health.lock()) health->while_blocked(state_->peer);
  }
  // A plain copy would share its text by a count that ThreadSanitizer cannot see, and draw a false report.
  if (const auto& error = state_->outcome.error) throw Error(error->kind(), error->what(), error->culprits());
  return true;
}

int Request::source() const { return done() ? state_->outcome.source : -1; }

}  // namespace shoal::comm
