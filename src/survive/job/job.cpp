#include "survive/job/job.hpp"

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
  session_.step = 0;
}

Action Job::counted(Action action) {
  if (action == Action::Run) steps_noted_ = names_given_ = 0;
  return action;
}

void Job::end() {
  if (recovery_) recovery_->end();
  session_.is_inside = false;
  session_.hooks = {};
  ++functions_done_;
}

const KeeperClient* Job::keeper() {
  if (launcher_restarts_ranks()) connect();
  return recovery_ && recovery_->can_restore() ? recovery_->keeper() : nullptr;
}

std::string Job::next_name() {
  recovery_->note_groups_made();
  return c10::str(functions_done_, '.', names_given_++);
}

void Job::retain(const std::string& name, std::shared_ptr<void> memory) {
  session_.retained[name].push_back(std::move(memory));
}

void Job::watch(const c10::intrusive_ptr<c10d::Backend>& backend) {
  if (recovery_) recovery_->watch(backend);
}

void Job::note_step(std::int64_t step) {
  // A run's first two are enough to show that the job has got further, should no rank be left to say so.
  if (steps_noted_++ < 2 && recovery_) recovery_->keeper()->send(protocol::StepDone{step});
  session_.step = step;
}

}  // namespace shoal::survival
