#include "backend/runtime/job_queue.hpp"

#include <pthread.h>

#include <thread>
#include <utility>

namespace shoal::backend {
namespace {

constexpr std::chrono::milliseconds kTurn{50};
constexpr std::chrono::milliseconds kExtendedTurn{1000};
constexpr int kMostFreeThreads = 2;

thread_local JobQueue* own_queue = nullptr;
thread_local std::uint64_t own_turn = 0;  // 0 in an urgent job, which has none.

}  // namespace

void JobQueue::push(std::function<void()> job, bool urgent) {
  const std::lock_guard lock(mutex_);
  keep_a_thread_free();
  (urgent ? urgent_jobs_ : jobs_).push_back(std::move(job));
  ++pushed_;
  changed_.notify_all();
}

void JobQueue::wait_for_earlier_jobs() {
  if (own_queue == this || !owner_process_.is_this_process()) return;
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this, earlier = pushed_] { return finished_ >= earlier; });
}

void JobQueue::keep_a_thread_free() {
  if ((order_ == Order::Strict ? threads_ : free_threads_) > 0) return;
  std::thread([self = shared_from_this()] { self->serve(); }).detach();
  ++threads_;
  ++free_threads_;
}

void JobQueue::extend_turn() {
  if (!own_queue) return;
  const std::lock_guard lock(own_queue->mutex_);
  if (own_turn != 0 && own_turn == own_queue->turn_) own_queue->turn_ends_ = Clock::now() + kExtendedTurn;
}

void JobQueue::serve() {
  pthread_setname_np(pthread_self(), order_ == Order::Strict ? "shoal-jobs" : "shoal-callback");
  own_queue = this;
  std::unique_lock lock(mutex_);
  while (true) {
    const bool urgent = !urgent_jobs_.empty();
    if (!urgent && jobs_.empty()) {
      if (stopping_ || free_threads_ > kMostFreeThreads) break;
      changed_.wait(lock);
      continue;
    }
    if (const Clock::time_point turn_ends = turn_ends_; !urgent && Clock::now() < turn_ends) {
      changed_.wait_until(lock, turn_ends);
      continue;
    }
    auto& queue = urgent ? urgent_jobs_ : jobs_;
    std::function<void()> job = std::move(queue.front());
    queue.pop_front();
    own_turn = urgent ? 0 : ++turn_;
    if (!urgent) turn_ends_ = Clock::now() + kTurn;
    --free_threads_;
    if (!jobs_.empty() || !urgent_jobs_.empty()) keep_a_thread_free();
    changed_.notify_all();
    lock.unlock();
    job();
    job = nullptr;
    lock.lock();
    ++free_threads_;
    ++finished_;
    if (!urgent && own_turn == turn_) turn_ends_ = {};
    if (order_ == Order::Strict) changed_.notify_all();
  }
  --free_threads_;
  --threads_;
  own_queue = nullptr;
  changed_.notify_all();
}

void JobQueue::stop() {
  if (!owner_process_.is_this_process()) return;
  std::unique_lock lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
  // A job does not wait for the others, which may be waiting for it.
  if (own_queue != this) changed_.wait(lock, [this] { return threads_ == 0; });
}

}  // namespace shoal::backend
