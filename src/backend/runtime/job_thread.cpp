#include "backend/runtime/job_thread.hpp"

#include <pthread.h>

#include <utility>

namespace shoal::backend {

std::shared_ptr<JobThread> JobThread::start() {
  auto jobs = std::make_shared<JobThread>();
  jobs->thread_ = std::thread([jobs] { jobs->serve(); });
  return jobs;
}

void JobThread::push(std::function<void()> job) {
  const std::lock_guard lock(mutex_);
  jobs_.push_back(std::move(job));
  ++pushed_;
  changed_.notify_all();
}

void JobThread::wait_for_earlier_jobs() {
  if (!can_wait()) return;
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this, earlier = pushed_] { return finished_ >= earlier; });
}

void JobThread::stop() {
  if (getpid() != process_) return;  // A forked child has no thread to stop, and the thread's share keeps this alive.
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    changed_.notify_all();
  }
  if (can_wait()) {
    thread_.join();
  } else {
    thread_.detach();
  }
}

bool JobThread::can_wait() const { return getpid() == process_ && std::this_thread::get_id() != thread_.get_id(); }

void JobThread::serve() {
  pthread_setname_np(pthread_self(), "shoal-jobs");
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return stopping_ || !jobs_.empty(); });
    if (jobs_.empty()) return;
    std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    job();
    job = nullptr;
    lock.lock();
    ++finished_;
    changed_.notify_all();
  }
}

}  // namespace shoal::backend
