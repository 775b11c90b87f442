#include "survive/run/protection.hpp"

#include <algorithm>
#include <cstdio>
#include <utility>

#include "backend/recovery.hpp"
#include "checkpoint/recovery.hpp"
#include "shoal/backend/group.hpp"
#include "shoal/backend/label.hpp"
#include "shoal/checkpoint/error.hpp"
#include "survive/job/job.hpp"
#include "survive/memory/backup.hpp"
#include "survive/memory/restorer.hpp"

namespace shoal::survival {
namespace {

void step_barrier(const checkpoint::Ranks& ranks, std::int64_t step) {
  const Label label(c10::str("protecting step ", step));
  Group(ranks.backend()).barrier();
}

}  // namespace

struct Protection::Memory {
  Memory(std::shared_ptr<HeldFilesClient> held_files, const std::vector<std::string>& hosts, int rank)
      : recorder(std::move(held_files), rank, static_cast<int>(hosts.size())), backup(recorder, hosts, rank) {}

  Recorder recorder;
  Backup backup;
};

Protection::Protection(const c10::intrusive_ptr<c10d::Backend>& group, ProtectOptions options)
    : ranks_(group, at::kCPU), options_(std::move(options)) {
  TORCH_CHECK_VALUE(options_.redundancy >= 0, "redundancy must be a number of steps, or 0, not ", options_.redundancy);
  folder_lock_ = checkpoint::reserve_folder(ranks_, options_.folder);
  Job& job = Job::of_this_process();
  number_ = job.begin_run();
  KeeperClient* keeper = group ? job.keeper() : nullptr;
  hosts_ = ranks_.all_gather(keeper != nullptr ? keeper->welcome().identity : "");
  if (keeper != nullptr && std::ranges::count(hosts_, "") == 0) {
    key_ = job.key_for(ranks_.broadcast(options_.name.value_or(options_.folder.string())));
    memory_ = std::make_shared<Memory>(keeper->held_files(key_), hosts_, ranks_.rank());
    job.retain(key_, {memory_, &memory_->recorder});
  }
  if (!ranks_.leads()) return;
  if (!memory_ && ranks_.size() > 1) {
    TORCH_WARN("shoal.protect keeps nothing in memory here, because nothing would run the job again after a fault. ",
               "Call it inside shoal.survive, under a launcher.");
  } else if (memory_ && options_.redundancy > 0 && !memory_->backup.has_buddy()) {
    TORCH_WARN("shoal.protect was asked for redundancy, but all ranks are on one host, so it makes no copy.");
  }
}

bool Protection::restore(checkpoint::LoadSteps steps, bool defers) {
  const Label label("restoring the last step");
  if (memory_ && defers) {
    steps.describe = [describe = std::move(steps.describe), &tensor_files = memory_->recorder.tensor_files()] {
      checkpoint::JobState state = describe();
      state.allocate_state = [&](at::IntArrayRef shape, at::ScalarType dtype) {
        return tensor_files.allocate(shape, dtype);
      };
      return state;
    };
  }
  std::optional<std::string> on_disk;
  std::optional<CheckpointError> folder_error;
  try {
    on_disk = checkpoint::read_newest_document(ranks_, options_.folder, kStepsName, "0");
  } catch (const CheckpointError& error) {
    folder_error = error;
  }
  const std::int64_t steps_on_disk = std::stoll(on_disk.value_or("0"));
  std::string loss;
  if (memory_) {
    const auto group = backend::communicator_of(*ranks_.backend());
    Restorer restorer(ranks_, *group, memory_->recorder, hosts_);
    std::optional<std::int64_t> restored;
    backend::with_torch_errors([&] { restored = restorer.restore(steps_on_disk, steps); });
    generation_ = restorer.next_generation();
    memory_->recorder.begin_generation(generation_, restorer.always_copied());
    if (restored) {
      steps_done_ = *restored;
      if (folder_error && ranks_.leads())
        TORCH_WARN("shoal.protect has the state in memory, but ", folder_error->what());
      return true;
    }
    loss = restorer.loss();
  }
  if (folder_error) throw CheckpointError(*folder_error);
  if (on_disk) {
    checkpoint::load_state(ranks_, options_.folder, steps);
    steps_done_ = steps_on_disk;
    source_ = " in " + options_.folder.string();
    return true;
  }
  if (!loss.empty()) {
    throw CheckpointError(CheckpointError::Kind::Damaged,
                          c10::str("the job cannot go on: ", loss, ", and there is no checkpoint. ",
                                   "To survive the loss of a host, give shoal.protect a redundancy or a folder"));
  }
  report("the start");
  return false;
}

void Protection::resume(std::optional<std::int64_t> steps, const Settings& given, const Settings& restored,
                        const std::function<Snapshot()>& describe) {
  if (steps_done_ == 0) {
    if (!steps) {
      throw CheckpointError(
          CheckpointError::Kind::Unfit,
          c10::str("the checkpoint in ", options_.folder.string(),
                   " does not say how many steps it has behind it: no run saved it, and its extra has no \"step\""));
    }
    steps_done_ = *steps;
  }
  if (memory_) record(describe(), /*backs_up=*/true);
  const std::string source = c10::str("step ", steps_done_, source_);
  // What memory holds was set by this very job.
  if (report(source) || source_.empty() || !ranks_.leads()) return;
  std::string overridden;
  for (const auto& [name, value] : given) {
    const auto found = restored.find(name);
    if (found != restored.end() && found->second != value)
      overridden += c10::str("; ", name, " is ", found->second, " there, not ", value);
  }
  std::fprintf(stderr, "shoal: going on from %s%s\n", source.c_str(), overridden.c_str());
}

bool Protection::report(const std::string& source) const {
  if (!memory_) return false;
  // Under torchrun only some hosts know who was lost. Their clocks differ, so they tell how long ago that was.
  Loss own = Job::of_this_process().take_loss();
  own.since = monotonic_now() - own.since;
  Loss earliest;
  for (const Loss& told : ranks_.all_gather(own)) {
    constexpr std::int64_t kSameMoment = 50'000'000;
    if (!told.what.empty() && monotonic_now() - told.since < earliest.since - kSameMoment) {
      earliest = {told.what, monotonic_now() - told.since};
    }
  }
  if (ranks_.leads()) report_recovery(earliest, source, ranks_.size());
  return !earliest.what.empty();
}

void Protection::step(bool defers, const std::vector<at::Tensor>& written, const std::function<Snapshot()>& advance) {
  TORCH_CHECK(!is_broken_, "An earlier step of this run raised an error half way. Let that error end the function ",
              "that survives, or call protect again.");
  TORCH_CHECK(
      Job::of_this_process().is_current(number_),
      "This run ended when protect was called again, since a death between the steps of two runs would restore ",
      "them at different steps. Protect one module that holds all the models, with all their optimizers.");
  is_broken_ = true;
  if (memory_) memory_->recorder.prepare(defers, written);
  Snapshot snapshot = advance();
  ++steps_done_;
  if (memory_) {
    record(std::move(snapshot),
           options_.redundancy > 0 && (is_first_record_ || steps_done_ % options_.redundancy == 0));
  } else {
    for (const fsdp::FusedBatch& batch : snapshot.batches) fsdp::step_batch(batch);
  }
  is_broken_ = false;
}

void Protection::record(Snapshot snapshot, bool backs_up) {
  Recorder& recorder = memory_->recorder;
  Backup& backup = memory_->backup;
  backs_up = backs_up && options_.redundancy > 0 && backup.has_buddy();
  recorder.write(steps_done_, std::move(snapshot));
  if (backs_up) backend::with_torch_errors([&] { backup.finish(); });
  step_barrier(ranks_, steps_done_);
  recorder.commit();
  Job& job = Job::of_this_process();
  job.note_step(steps_done_);
  if (backs_up) backend::with_torch_errors([&] { backup.start(*backend::communicator_of(*ranks_.backend())); });
  if (!std::exchange(is_first_record_, false)) return;

  if (backs_up) {
    backend::with_torch_errors([&] { backup.finish(); });
    step_barrier(ranks_, steps_done_);
  }
  recorder.held_files().keep_only(generation_);
  job.release_earlier(key_);
}

std::function<void()> Protection::save(const checkpoint::Describe& describe, int keep_last, bool in_background) const {
  TORCH_CHECK_VALUE(!options_.folder.empty(), "This run cannot save, because protect was given no folder.");
  TORCH_CHECK(steps_done_ > 0 && !is_broken_, "This run has no whole step to save.");
  const auto with_steps = [&] {
    checkpoint::JobState state = describe();
    state.documents[kStepsName] = {std::to_string(steps_done_)};
    return state;
  };
  if (in_background) return checkpoint::start_saving_state(ranks_, options_.folder, with_steps, keep_last);
  checkpoint::save_state(ranks_, options_.folder, with_steps, keep_last);
  return [] {};
}

}  // namespace shoal::survival
