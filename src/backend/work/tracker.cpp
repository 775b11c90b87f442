#include "backend/work/tracker.hpp"

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>

#include <exception>
#include <utility>
#include <vector>

#include "backend/runtime/interpreter.hpp"
#include "backend/runtime/refusal.hpp"

namespace shoal::backend {
namespace {

thread_local bool runs_callbacks = false;
thread_local const comm::Request* awaited_collective = nullptr;

template <typename Function>
void run_users_code(const char* what, const Function& function) {
  try {
    function();
  } catch (const std::exception& error) {
    TORCH_WARN(what, " threw: ", error.what());
  }
}

void abandon(std::function<void()> job) {
  static std::mutex mutex;
  static auto& never_destroyed = *new std::vector<std::function<void()>>();
  const std::lock_guard lock(mutex);
  never_destroyed.push_back(std::move(job));
}

}  // namespace

void Tracker::open() {
  const std::lock_guard lock(mutex_);
  ++open_;
}

void Tracker::close() {
  const std::lock_guard lock(mutex_);
  if (--open_ == 0) became_idle_.notify_all();
}

bool Tracker::idle() {
  const std::lock_guard lock(mutex_);
  return open_ == 0;
}

void Tracker::add_send(comm::Request send) {
  if (send.done()) return;
  const std::lock_guard lock(mutex_);
  if (sends_.size() == sends_.capacity()) {
    std::erase_if(sends_, [](const comm::Request& earlier) { return earlier.done(); });
    sends_.reserve(2 * sends_.size());
  }
  sends_.push_back(std::move(send));
}

void Tracker::wait_for_collective(const comm::Request& request) {
  const auto restore =
      c10::make_scope_exit([outer = std::exchange(awaited_collective, &request)] { awaited_collective = outer; });
  request.wait();
}

void Tracker::wait_until_idle() {
  if (on_callback_thread() || in_forked_child()) return;
  try {
    if (awaited_collective != nullptr) awaited_collective->wait_for({});
  } catch (const comm::Error&) {  // NOLINT(bugprone-empty-catch): the wait below the handler raises it.
  }
  do {
    std::unique_lock lock(mutex_);
    if (became_idle_.wait_for(lock, kInterruptPoll, [this] { return open_ == 0; })) return;
    const std::vector<comm::Request> sends = std::exchange(sends_, {});
    lock.unlock();
    for (const comm::Request& send : sends) send.start_clock();
  } while (!interrupted());
}

void Tracker::post(Job kind, std::function<void()> job) {
  // Unanswered receives fail as the exiting interpreter drops their group.
  if (interpreter_has_ended()) return abandon(std::move(job));
  std::unique_lock lock(mutex_);
  if (stopped_) {
    lock.unlock();
    run_users_code("A callback", job);
    return;
  }
  ++open_;
  auto as_callback = [self = shared_from_this(), job = std::move(job)]() mutable {
    runs_callbacks = true;
    run_users_code("A callback", job);
    job = nullptr;
    self->close();
  };
  (kind == Job::InOrder ? in_order_ : callbacks_)->push(std::move(as_callback), kind == Job::UrgentFutures);
}

bool Tracker::on_callback_thread() { return runs_callbacks; }

void Tracker::stop() {
  if (in_forked_child()) return;
  std::unique_lock lock(mutex_);
  stopped_ = true;
  lock.unlock();
  callbacks_->stop();
  in_order_->stop();

  lock.lock();
  const auto abort_hooks = std::exchange(abort_hooks_, {});
  const auto completion_hook = std::exchange(completion_hook_, nullptr);
  lock.unlock();
}

void Tracker::set_abort_hook(std::int64_t id, std::function<void()> hook) {
  auto held = std::make_shared<std::function<void()>>(std::move(hook));
  const std::lock_guard lock(mutex_);
  abort_hooks_[id].swap(held);
}

void Tracker::erase_abort_hook(std::int64_t id) {
  std::unique_lock lock(mutex_);
  const auto hook = abort_hooks_.extract(id);
  lock.unlock();
}

void Tracker::run_abort_hooks() {
  // A second thread waits for the hooks, or its error could end the process in the middle of one.
  run_unlocked([this] {
    const std::lock_guard running(aborting_);
    if (aborted_.exchange(true) || interpreter_has_ended()) return;
    std::unique_lock lock(mutex_);
    const auto hooks = abort_hooks_;
    lock.unlock();
    for (const auto& entry : hooks) run_users_code("An abort hook", *entry.second);
  });
}

void Tracker::set_completion_hook(CompletionHook hook) {
  auto held = std::make_shared<CompletionHook>(std::move(hook));
  const std::lock_guard lock(mutex_);
  SHOAL_CHECK_ARGUMENT(!completion_hook_, "A group has at most one completion hook.");
  completion_hook_ = std::move(held);
  has_completion_hook_ = true;
}

void Tracker::run_completion_hook(const c10d::WorkInfo& info) {
  std::unique_lock lock(mutex_);
  const auto hook = completion_hook_;
  lock.unlock();
  if (hook) run_users_code("A completion hook", [&] { (*hook)(std::make_shared<c10d::WorkInfo>(info)); });
}

}  // namespace shoal::backend
