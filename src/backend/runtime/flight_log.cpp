#include "backend/runtime/flight_log.hpp"

#include <unistd.h>

#include <utility>

#include "backend/runtime/torch_versions.hpp"
#include "comm/os/process.hpp"

#if SHOAL_TORCH_HAS_OPEN_RECORDER
#include <c10/util/ApproximateClock.h>
#include <c10/util/thread_name.h>
#include <torch/csrc/profiler/combined_traceback.h>
#include <torch/csrc/distributed/c10d/FlightRecorder.hpp>
#include <torch/csrc/distributed/c10d/Utils.hpp>

#include <algorithm>
#include <mutex>
#include <set>
#include <thread>
#include <tuple>
#include <vector>
#endif

namespace shoal::backend {
namespace {

thread_local const FlightEntry* awaited_entry = nullptr;

}  // namespace

FlightEntry::Awaited::Awaited(const FlightEntry& entry) : outer_(std::exchange(awaited_entry, &entry)) {}

FlightEntry::Awaited::~Awaited() { awaited_entry = outer_; }

void FlightEntry::note_blocked() {
  // Any other thread would be ended by taking the lock of an interpreter that exits.
  if (awaited_entry != nullptr && gettid() == getpid()) std::exchange(awaited_entry, nullptr)->add_stack();
}

bool FlightLog::is_asked_for() { return !comm::environment_value("TORCH_FR_BUFFER_SIZE").empty(); }

#if SHOAL_TORCH_HAS_OPEN_RECORDER

using Recorder = c10d::FlightRecorder<c10::Event>;

/// The recorder's mutex guards what is not constant.
struct RecordedGroup {
  Recorder& recorder;
  const std::string prefix;
  const bool stacks_every_call = FlightLog::is_asked_for();
  const std::shared_ptr<c10d::ProcessGroupStatus> status = std::make_shared<c10d::ProcessGroupStatus>();
  std::optional<std::size_t> id;
  std::tuple<std::string, std::string> name;
  bool recorded_by_torch = false;

  Recorder::Entry* find(std::size_t index, std::size_t entry_id, std::size_t epoch) const {
    Recorder::Entry& entry = recorder.entries_[index];
    return entry.id_ == entry_id && entry.reset_epoch_ == epoch ? &entry : nullptr;
  }
};

namespace {

void show_tensors(at::TensorList tensors, std::vector<c10::ScalarType>& dtypes,
                  c10::SmallVectorImpl<std::int64_t>& dims, c10::SmallVectorImpl<std::int64_t>& sizes) {
  dtypes.clear();
  dims.clear();
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined()) continue;
    const at::IntArrayRef shape = tensor.sizes();
    dtypes.push_back(tensor.scalar_type());
    dims.push_back(std::ssize(shape));
    sizes.append(shape.begin(), shape.end());
  }
}

/// Entries never die. If each call allocated its own, those small blocks would land between autograd's large ones and
/// keep them from merging, so that the heap grew with every step. They are therefore made many at a time.
void add_entry(Recorder& recorder) {
  constexpr std::size_t kBatch = 2048;
  constexpr std::size_t kRoomForText = 112;
  static std::mutex mutex;
  static auto& spare = *new std::vector<Recorder::Entry>();
  const std::scoped_lock lock(mutex);
  if (spare.empty()) {
    spare.resize(std::min(kBatch, recorder.max_entries_));
    for (Recorder::Entry& entry : spare) {
      entry.profiling_name_.reserve(kRoomForText);
      std::get<1>(entry.pg_name_).reserve(kRoomForText / 2);
      entry.input_dtypes_.reserve(16);
      entry.output_dtypes_.reserve(16);
    }
  }
  if (recorder.entries_.empty()) recorder.entries_.reserve(std::min(kBatch, recorder.max_entries_));
  recorder.entries_.push_back(std::move(spare.back()));
  spare.pop_back();
}

}  // namespace

FlightLog::FlightLog(const std::string& backend, int rank_in_job, bool of_the_job) {
  Recorder& recorder = *c10d::getFlightRecorder(backend);
  if (!recorder.enabled_) return;
  group_ = std::make_shared<RecordedGroup>(RecordedGroup{recorder, backend + ":"});
  if (of_the_job || recorder.getRank() < 0) recorder.setRank(rank_in_job);
}

void FlightLog::introduce(const std::string& name, const std::string& description, std::vector<std::uint64_t> ranks) {
  if (group_) {
    static std::mutex mutex;
    static auto& own_names = *new std::set<std::tuple<std::string, std::string, std::string>>();
    Recorder& recorder = group_->recorder;
    const std::scoped_lock lock(mutex, recorder.mutex_);
    group_->name = {name, description};
    // torch records a group that also has another backend, and has then introduced it already.
    group_->recorded_by_torch =
        recorder.pg_name_to_ranks_.contains(group_->name) && !own_names.contains({group_->prefix, name, description});
    if (!group_->recorded_by_torch) {
      own_names.emplace(group_->prefix, name, description);
      recorder.pg_name_to_ranks_[group_->name] = std::move(ranks);
      auto& statuses = recorder.all_pg_status_;
      if (!group_->id) group_->id = statuses.empty() ? 0 : statuses.rbegin()->first + 1;
      statuses[*group_->id] = group_->status;
    }
  }
  introduced_.store(true, std::memory_order_release);
}

FlightEntry FlightLog::record(const Call& call) {
  if (!group_) return {};
  static const auto& no_stack = *new auto(std::make_shared<torch::CapturedTraceback>());
  thread_local const std::string thread_name = c10::getThreadName();
  const c10::time_t now = c10::getTime();
  Recorder& recorder = group_->recorder;
  const std::lock_guard lock(recorder.mutex_);
  if (group_->recorded_by_torch) return {};

  FlightEntry made;
  made.group_ = group_;
  made.index_ = std::exchange(recorder.next_, recorder.next_ + 1 == recorder.max_entries_ ? 0 : recorder.next_ + 1);
  made.id_ = recorder.id_++;
  made.epoch_ = recorder.reset_epoch_;
  if (made.index_ == recorder.entries_.size()) add_entry(recorder);

  Recorder::Entry& entry = recorder.entries_[made.index_];
  entry.id_ = made.id_;
  entry.reset_epoch_ = made.epoch_;
  entry.pg_id_ = group_->id.value_or(0);
  entry.pg_name_ = group_->name;
  entry.collective_seq_id_ = call.collectives;
  entry.p2p_seq_id_ = call.messages;
  entry.op_id_ = call.collectives + call.messages - 1;
  entry.profiling_name_.assign(group_->prefix).append(call.name);
  if (!call.detail.empty()) {
    entry.profiling_name_.append(" ").append(call.detail);
    // torch takes what follows the last colon for the call's name.
    std::replace(entry.profiling_name_.end() - std::ssize(call.detail), entry.profiling_name_.end(), ':', ';');
  }
  if (entry.traceback_ != no_stack) entry.traceback_ = no_stack;
  entry.start_ = entry.end_ = nullptr;
  entry.time_created_ = now;
  entry.timeout_ms_ = call.timeout.count();
  entry.isP2P_ = call.is_message;
  entry.duration_.reset();
  entry.time_discovered_started_.reset();
  entry.time_discovered_completed_.reset();
  entry.sizes_.clear();
  show_tensors(call.inputs, entry.input_dtypes_, entry.input_dims_, entry.sizes_);
  show_tensors(call.outputs, entry.output_dtypes_, entry.output_dims_, entry.sizes_);
  entry.thread_id_ = std::this_thread::get_id();
  entry.thread_name_ = thread_name;
  entry.retired_ = false;
  group_->status->lastEnqueuedSeq = static_cast<std::int64_t>(entry.op_id_);
  return made;
}

void FlightLog::dump_on_failure(const std::string& backend) {
  static std::atomic<bool> dumped = false;
  if (!c10d::getCvarBool(c10d::TORCH_FR_DUMP_ON_TIMEOUT, true) || dumped.exchange(true)) return;
  c10d::try_dump_fr_trace_file(/*includeCollectives=*/true, c10d::getCvarBool(c10d::TORCH_INCLUDE_STACK_TRACE, true),
                               c10d::getCvarBool(c10d::TORCH_INCLUDE_ONLY_ACTIVE, false), backend);
}

void FlightEntry::mark_completed(std::chrono::nanoseconds duration) const {
  if (!group_) return;
  const std::lock_guard lock(group_->recorder.mutex_);
  Recorder::Entry* entry = group_->find(index_, id_, epoch_);
  if (entry == nullptr) return;
  entry->time_discovered_started_ = entry->time_created_;
  entry->time_discovered_completed_ = entry->time_created_ + duration.count();
  entry->duration_ = std::chrono::duration<float, std::milli>(duration).count();
  entry->retired_ = true;
  group_->status->lastCompletedSeq = static_cast<std::int64_t>(entry->op_id_);
}

void FlightEntry::add_stack_if_asked() const {
  if (group_ && group_->stacks_every_call) add_stack();
}

void FlightEntry::add_stack() const {
  if (!group_) return;
  auto stack = torch::CapturedTraceback::gather(/*python=*/true, /*script=*/true, group_->recorder.capture_cpp_stack_);
  const std::lock_guard lock(group_->recorder.mutex_);
  if (Recorder::Entry* entry = group_->find(index_, id_, epoch_)) entry->traceback_.swap(stack);
}

#else

FlightLog::FlightLog(const std::string& /*backend*/, int /*rank_in_job*/, bool /*of_the_job*/) : introduced_(true) {}
void FlightLog::introduce(const std::string& /*name*/, const std::string& /*description*/,
                          std::vector<std::uint64_t> /*ranks*/) {}
FlightEntry FlightLog::record(const Call& /*call*/) { return {}; }
void FlightLog::dump_on_failure(const std::string& /*backend*/) {}
void FlightEntry::mark_completed(std::chrono::nanoseconds /*duration*/) const {}
void FlightEntry::add_stack_if_asked() const {}
void FlightEntry::add_stack() const {}

#endif

}  // namespace shoal::backend
