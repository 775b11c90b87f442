#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "survive/job/notice.hpp"
#include "survive/job/recovery.hpp"
#include "survive/memory/recorder.hpp"

namespace shoal::survival {

/// This process's part in a job that survives. There is one, and it is never destroyed: at an exit, the memory that it
/// retains must stay as it is for the ranks that come after.
class Job {
 public:
  static Job& of_this_process();

  void enter(const SurviveOptions& options, Hooks hooks);
  /// These throw c10::DistBackendError if the job cannot go on.
  Action begin() { return connect() ? counted(recovery_->begin()) : Action::Dismissed; }
  Action fail(const Failure& failure) { return end_notice(), counted(recovery_->fail(failure)); }
  Action finish() { return end_notice(), check_may_end(), counted(recovery_->finish()); }
  /// Follows enter(), after any last action or exception.
  void end();

  /// Null if memory that is protected now could never be restored.
  KeeperClient* keeper();
  /// Ends the last run that was protected, since a job has one at a time, and returns the number of the new one.
  std::int64_t begin_run();
  bool is_current(std::int64_t run) const { return run == current_run_; }
  /// What the keeper knows the next state by. It is the same in every run of the function.
  std::string key_for(const std::string& name);
  /// Keeps the current run's recorder alive, since a record may have tensors in it.
  void retain(const std::string& key, std::shared_ptr<Recorder> recorder);
  /// All but the last.
  void release_earlier(const std::string& key) { session_.retained[key] = {session_.retained[key].back()}; }
  /// A fault ends the calls of this backend too.
  void watch(const c10::intrusive_ptr<c10d::Backend>& backend);
  void note_step(std::int64_t step);
  /// For as long as the result lives, and no later run has begun.
  std::shared_ptr<void> take_notice(std::function<bool()> has_failed);
  /// These ranks have handed their state over, and their hosts will take no more part.
  void note_leaving(const std::vector<int>& ranks) { recovery_->note_leaving(ranks); }
  /// Unless it is empty, the function may not return, nor another run begin, nor the process exit with 0.
  void refuse_to_end(std::string why);
  Loss take_loss() { return std::exchange(session_.loss, {}); }

 private:
  Job() = default;

  /// False for a spare that is not needed.
  bool connect();
  void end_notice();
  void check_may_end();
  /// Begins a run's counts anew.
  Action counted(Action action);

  Session session_;
  /// Null until it has connected.
  std::unique_ptr<Recovery> recovery_;
  comm::OwnerProcess connected_in_;
  int functions_done_ = 0;
  std::int64_t current_run_ = 0;
  // In this run of the function.
  std::string why_not_to_end_;
  std::weak_ptr<Recorder> recorder_;
  std::weak_ptr<std::optional<Notice>> notice_;
  std::map<std::string, int> uses_of_name_;
  std::int64_t runs_ = 0;
  std::int64_t steps_noted_ = 0;
};

}  // namespace shoal::survival
