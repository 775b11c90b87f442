#include "survive/job/job.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "shoal/backend/launch.hpp"
#include "shoal/checkpoint/error.hpp"
#include "survive/memory/leftovers.hpp"

namespace shoal::survival {

Job& Job::of_this_process() {
  static Job* job = nullptr;
  // A forked child has neither the connection nor the thread.
  if (job == nullptr || (job->recovery_ && !job->connected_in_.is_this_process())) job = new Job;
  return *job;
}

bool Job::connect() {
  if (!recovery_) {
    recovery_ = choose_recovery(session_);
    connected_in_ = {};
  }
  return recovery_ != nullptr;
}

void Job::enter(const SurviveOptions& options, Hooks hooks) {
  TORCH_CHECK_VALUE(options.min_ranks > 0 && options.multiple_of > 0 && options.tries > 0,
                    "survive needs min_ranks, multiple_of and tries of at least 1.");
  TORCH_CHECK(!session_.is_inside, "A function that survives cannot call another that does.");
  session_.is_inside = true;
  session_.options = options;
  session_.hooks = std::move(hooks);
  session_.progress = {};
}

Action Job::counted(Action action) {
  if (action != Action::Run) return action;
  why_not_to_end_.clear();
  uses_of_name_.clear();
  runs_ = 0;
  recorder_.reset();
  // An earlier function's ranks may still be writing, under a launcher that restarts.
  if (KeeperClient* const client = functions_done_ == 0 || !launcher_restarts_ranks() ? keeper() : nullptr)
    free_leftovers(client->held_files("")->list(), read_launch().rank);
  return action;
}

void Job::end() {
  end_notice();
  if (recovery_) recovery_->end();
  session_.is_inside = false;
  session_.hooks = {};
  ++functions_done_;
}

KeeperClient* Job::keeper() {
  if (launcher_restarts_ranks()) connect();
  return recovery_ && recovery_->can_restore() ? recovery_->keeper() : nullptr;
}

void Job::refuse_to_end(std::string why) {
  why_not_to_end_ = std::move(why);
  // glibc lets a handler call exit again, which runs the remaining handlers and takes the new status.
  [[maybe_unused]] static const int registered = ::on_exit(
      [](int status, void* /*unused*/) {
        const std::string& why = of_this_process().why_not_to_end_;
        if (status != 0 || why.empty()) return;
        std::fprintf(stderr, "shoal: %s\n", why.c_str());
        std::exit(1);  // NOLINT(concurrency-mt-unsafe)
      },
      nullptr);
}

void Job::check_may_end() {
  if (!why_not_to_end_.empty()) throw CheckpointError(CheckpointError::Kind::Unfit, std::exchange(why_not_to_end_, {}));
}

std::int64_t Job::begin_run() {
  check_may_end();
  if (const std::shared_ptr<Recorder> earlier = std::exchange(recorder_, {}).lock()) earlier->seal();
  return ++current_run_;
}

std::shared_ptr<void> Job::take_notice(std::function<bool()> has_failed) {
  end_notice();
  const auto notice = std::make_shared<std::optional<Notice>>(std::in_place, std::move(has_failed));
  notice_ = notice;
  return notice;
}

void Job::end_notice() {
  if (const auto notice = notice_.lock()) notice->reset();
}

std::string Job::key_for(const std::string& name) {
  recovery_->note_groups_made();
  ++runs_;
  steps_noted_ = 0;
  note_step(0);
  return c10::str(functions_done_, '.', uses_of_name_[name]++, '.', name);
}

void Job::retain(const std::string& key, std::shared_ptr<Recorder> recorder) {
  recorder_ = recorder;
  session_.retained[key].push_back(std::move(recorder));
}

void Job::watch(const c10::intrusive_ptr<c10d::Backend>& backend) {
  if (recovery_) recovery_->watch(backend);
}

void Job::note_step(std::int64_t step) {
  recovery_->note_step();
  // A run's start and first two records show that the job has got further, should no rank be left to say so.
  if (steps_noted_++ < 3) recovery_->keeper()->send(protocol::Advanced{{runs_, step}});
  session_.progress = std::max(session_.progress, {runs_, step});
}

}  // namespace shoal::survival
