#include "survive/run/protection.hpp"

#include <algorithm>
#include <cstdio>
#include <numeric>
#include <utility>

#include "backend/recovery.hpp"
#include "checkpoint/recovery.hpp"
#include "comm/text.hpp"
#include "shoal/backend/error.hpp"
#include "shoal/backend/label.hpp"
#include "shoal/checkpoint/error.hpp"
#include "survive/job/job.hpp"
#include "survive/memory/backup.hpp"
#include "survive/memory/restorer.hpp"

namespace shoal::survival {
namespace {

constexpr std::chrono::years kNever{1};
constexpr const char* kStepsName = "run/steps";

/// A barrier that returns the bits that any rank has set.
std::uint8_t meet(const checkpoint::Ranks& ranks, std::int64_t step, std::uint8_t bits = 0) {
  const std::string label = c10::str("protecting step ", step);
  backend::with_torch_errors([&] {
    backend::communicator_of(*ranks.backend())
        ->run(comm::AllReduce{&bits, &bits, 1, comm::DataType::UInt8, {comm::ReduceOp::BitOr}}, {label});
  });
  return bits;
}

}  // namespace

struct Protection::Memory {
  Memory(std::shared_ptr<HeldFilesClient> held_files, const std::vector<std::string>& hosts, int rank)
      : recorder(std::move(held_files), rank, static_cast<int>(hosts.size())),
        backup(recorder, choose_buddies(hosts), rank) {}

  Recorder recorder;
  Backup backup;
  std::optional<Backup> handover;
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
    std::vector<int> all(ranks_.size());
    std::iota(all.begin(), all.end(), 0);
    backend::with_torch_errors([&] { aside_ = backend::communicator_of(*group)->split(all, {.timeout = kNever}); });
    if (memory_->backup.has_buddy())
      notice_ = job.take_notice([watched = backend::communicator_of(*group)] { return watched->error().has_value(); });
  }
  if (!ranks_.leads()) return;
  if (!memory_ && ranks_.size() > 1) {
    TORCH_WARN("shoal.protect keeps nothing in memory here, because nothing would run the job again after a fault. ",
               "Call it inside shoal.survive, under a launcher.");
  } else if (memory_ && options_.redundancy > 0 && !memory_->backup.has_buddy()) {
    TORCH_WARN("shoal.protect was asked for redundancy, but all ranks are on one host, so it makes no copy.");
  }
}

Protection::~Protection() {
  if (aside_ && unsettled_) aside_->abort("the run has ended");
}

Recorder* Protection::recorder() const { return memory_ ? &memory_->recorder : nullptr; }

bool Protection::is_current() const { return Job::of_this_process().is_current(number_); }

std::optional<Protection::Restored> Protection::restore(checkpoint::LoadSteps steps) {
  const Label label("restoring the last step");
  if (memory_) {
    fsdp::observe_steps(std::shared_ptr<Recorder>(memory_, recorder()));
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
  steps_on_disk_ = std::stoll(on_disk.value_or("0"));
  std::string loss;
  if (memory_) {
    const auto group = backend::communicator_of(*ranks_.backend());
    Restorer restorer(ranks_, *group, memory_->recorder, hosts_);
    std::optional<std::int64_t> restored;
    // A checkpoint is saved before its step's record. Making that step again also makes what followed the save.
    backend::with_torch_errors([&] { restored = restorer.restore(steps_on_disk_ - 1, steps); });
    generation_ = restorer.next_generation();
    memory_->recorder.begin_generation(generation_, restorer.always_copied());
    if (restored) {
      if (folder_error && ranks_.leads())
        TORCH_WARN("shoal.protect has the state in memory, but ", folder_error->what());
      return Restored{*restored};
    }
    loss = restorer.loss();
  }
  if (folder_error) throw CheckpointError(*folder_error);
  if (on_disk) {
    load_folder(steps);
    return Restored{steps_on_disk_, /*is_from_folder=*/true};
  }
  if (!loss.empty()) {
    throw CheckpointError(CheckpointError::Kind::Damaged,
                          c10::str("the job cannot go on: ", loss, ", and there is no checkpoint. ",
                                   "To survive the loss of a host, give shoal.protect a redundancy or a folder"));
  }
  report("the start");
  return std::nullopt;
}

void Protection::load_folder(const checkpoint::LoadSteps& steps) const {
  checkpoint::load_state(ranks_, options_.folder, steps);
}

void Protection::announce(const Restored& restored, const Settings& given, const Settings& found) const {
  const std::string source =
      c10::str("step ", restored.steps, restored.is_from_folder ? " in " + options_.folder.string() : "");
  // What memory holds was set by this very job.
  if (report(source) || !restored.is_from_folder || !ranks_.leads()) return;
  std::string overridden;
  for (const auto& [name, value] : given) {
    if (found.contains(name) && found.at(name) != value)
      overridden += c10::str("; ", name, " is ", found.at(name), " there, not ", value);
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

void Protection::write(std::int64_t step, const Snapshot* snapshot, bool goes_on) {
  unsettled_ = {step, snapshot != nullptr};
  if (++serial_; snapshot != nullptr) memory_->recorder.write(serial_, step, *snapshot);
  if (!goes_on) return;
  comm::Request all_written = aside_->start(comm::Barrier{});
  if (snapshot != nullptr) memory_->recorder.commit_after(std::move(all_written));
}

bool Protection::settle(bool flag) {
  constexpr std::uint8_t kFlag = 1;
  constexpr std::uint8_t kUnwritten = 2;
  constexpr std::uint8_t kNotice = 4;
  if (!unsettled_) return false;
  const auto [step, is_written] = *unsettled_;
  Backup& backup = memory_->backup;
  const bool is_first = !last_backed_up_;
  const int every = backup.has_buddy() ? options_.redundancy : 0;
  const bool backs_up = every > 0 && (is_first || step / every > *last_backed_up_ / every);
  if (backs_up) backend::with_torch_errors([&] { backup.finish(); });
  const std::uint8_t bits =
      meet(ranks_, step, (flag ? kFlag : 0) | (is_written ? 0 : kUnwritten) | (Notice::has_come() ? kNotice : 0));
  unsettled_.reset();
  if (is_written) memory_->recorder.commit();
  if (bits == kNotice) hand_over(step);
  if (bits != 0) return (bits & kFlag) != 0;

  if (backs_up || is_first) last_backed_up_ = step;
  if (backs_up) backend::with_torch_errors([&] { backup.start(*backend::communicator_of(*ranks_.backend())); });
  if (!is_first) return false;
  if (backs_up) {
    backend::with_torch_errors([&] { backup.finish(); });
    meet(ranks_, step);
  }
  // The last to let a file go takes the time to free it, and the keeper has that time.
  Job::of_this_process().release_earlier(key_);
  meet(ranks_, step);
  const bool leads_host = std::ranges::find(hosts_, hosts_[ranks_.rank()]) - hosts_.begin() == ranks_.rank();
  if (leads_host) memory_->recorder.held_files().keep_only(generation_);
  return false;
}

void Protection::hand_over(std::int64_t step) {
  const Label label("handing the state over");
  const std::vector<int> buddies = choose_staying_buddies(hosts_, ranks_.all_gather(Notice::has_come()));
  if (!buddies.empty()) {
    backend::with_torch_errors([&] {
      memory_->backup.finish();
      memory_->handover.emplace(memory_->recorder, buddies, ranks_.rank());
      memory_->handover->start(*backend::communicator_of(*ranks_.backend()));
      memory_->handover->finish();
    });
  }
  std::vector<int> leaving;
  for (int rank = 0; rank < ranks_.size(); ++rank) {
    if (buddies.empty() || buddies[rank] >= 0) leaving.push_back(rank);
  }
  const bool leaves = std::ranges::count(leaving, ranks_.rank()) > 0;
  if (!leaves) Job::of_this_process().note_leaving(leaving);
  try {
    meet(ranks_, step);
  } catch (const c10::DistError&) {
    // A rank that has got through may have left already.
  }
  if (leaves) Notice::leave();
  throw_group_error({comm::ErrorKind::PeerLost, comm::ranks_text(leaving) + " left on notice", leaving});
}

void Protection::note_step(std::int64_t step) const {
  if (memory_) Job::of_this_process().note_step(step);
}

std::function<void()> Protection::save(std::int64_t steps, const checkpoint::Describe& describe, int keep_last,
                                       bool in_background) const {
  const auto with_steps = [&] {
    checkpoint::JobState state = describe();
    state.documents[kStepsName] = {std::to_string(steps)};
    return state;
  };
  if (in_background) return checkpoint::start_saving_state(ranks_, options_.folder, with_steps, keep_last);
  checkpoint::save_state(ranks_, options_.folder, with_steps, keep_last);
  return [] {};
}

}  // namespace shoal::survival
