#include "backend/runtime/callback_threads.hpp"

#include <pthread.h>

#include <thread>
#include <utility>

namespace shoal::backend {
namespace {

constexpr std::chrono::milliseconds kTurn{50};
constexpr std::chrono::milliseconds kExtendedTurn{1000};
constexpr int kMostFreeThreads = 2;

thread_local CallbackThreads* own_pool = nullptr;
thread_local std::uint64_t own_turn = 0;  // 0 in an urgent job, which has none.

}  // namespace

void CallbackThreads::push(std::function<void()> job, bool urgent) {
  const std::lock_guard lock(mutex_);
  (urgent ? urgent_jobs_ : jobs_).push_back(std::move(job));
  keep_a_thread_free();
  changed_.notify_all();
}

void CallbackThreads::keep_a_thread_free() {
  if (free_threads_ > 0 || (jobs_.empty() && urgent_jobs_.empty())) return;
  std::thread([self = shared_from_this()] { self->serve(); }).detach();
  ++threads_;
  ++free_threads_;
}

void CallbackThreads::extend_turn() {
  if (!own_pool) return;
  const std::lock_guard lock(own_pool->mutex_);
  if (own_turn != 0 && own_turn == own_pool->turn_) own_pool->turn_ends_ = Clock::now() + kExtendedTurn;
}

void CallbackThreads::serve() {
  pthread_setname_np(pthread_self(), "shoal-callback");
  own_pool = this;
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
    keep_a_thread_free();
    changed_.notify_all();
    lock.unlock();
    job();
    job = nullptr;
    lock.lock();
    ++free_threads_;
    if (!urgent && own_turn == turn_) turn_ends_ = {};
  }
  --free_threads_;
  --threads_;
  own_pool = nullptr;
  changed_.notify_all();
}

void CallbackThreads::stop() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
  // A job does not wait for the others, which may be waiting for it.
  if (own_pool != this) changed_.wait(lock, [this] { return threads_ == 0; });
}

}  // namespace shoal::backend
