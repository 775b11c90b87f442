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

std::shared_ptr<ProgressEngine> Request::State::busy_engine() const {
  return done.load(std::memory_order_acquire) || !owner_process.is_this_process() ? nullptr : engine.lock();
}

void Request::State::note_wait(bool timed) const {
  if (const auto busy = busy_engine()) busy->note_wait(*this, timed);
}

bool Request::State::wait_until(Instant deadline, bool timed) {
  const auto is_done = [this] { return done.load(std::memory_order_acquire); };
  // Request's contract lets no other waiting thread run the completion.
  if (const auto busy = busy_engine(); busy && starter == std::this_thread::get_id()) busy->progress(*this, deadline);
  note_wait(false);
  // A short call is over sooner than this thread could sleep and be woken.
  const Instant spin_until = std::min(deadline, Clock::now() + std::chrono::microseconds(100));
  while (!is_done() && Clock::now() < spin_until) sched_yield();
  while (!is_done()) {
    std::unique_lock lock(mutex);
    if (changed.wait_until(lock, std::min(deadline, Clock::now() + kNap), is_done)) break;
    lock.unlock();
    note_wait(timed);
    if (Clock::now() >= deadline) return false;
    // The call still owns its buffers, so an interrupt fails the group and the wait goes on until the call notices.
    if (const std::shared_ptr<Health> group = health.lock()) group->while_blocked(peer);
  }
  if (!outcome.error) return true;
  if (const std::shared_ptr<Health> group = health.lock()) group->note_raised(*outcome.error);
  throw copy_of(*outcome.error);
}

bool Request::done() const { return state_->done.load(std::memory_order_acquire); }

void Request::wait() const { state_->wait_until(Instant::max(), true); }

bool Request::wait_for(Milliseconds patience) const {
  return state_->wait_until(Clock::now() + bounded(patience), false);
}

void Request::start_clock() const { state_->note_wait(true); }

int Request::source() const { return done() ? state_->outcome.source : -1; }

}  // namespace shoal::comm
