#include "backend/backend.hpp"

#include <limits>
#include <utility>

#include "backend/runtime/convert.hpp"
#include "backend/runtime/interpreter.hpp"
#include "backend/runtime/refusal.hpp"
#include "backend/startup/group_registry.hpp"
#include "backend/startup/store.hpp"
#include "shoal/backend/label.hpp"

namespace shoal::backend {
namespace {

bool is_receive(const c10d::Work& work) {
  return work.retrieveOpType() == c10d::OpType::RECV || work.retrieveOpType() == c10d::OpType::RECVANYSOURCE;
}

/// The backend that the program asked for.
std::string requested_backend(const Options& options) { return options.stands_in_for_gloo() ? "gloo" : "shoal"; }

/// torch's hooks and the program's have ids that count from 0.
constexpr std::int64_t kDumpHook = std::numeric_limits<std::int64_t>::min();

}  // namespace

Backend::Backend(const StorePtr& store, int rank, int size, const backend::Options& options)
    : Backend(options.await_reconfigure ? nullptr : meet(store, rank, size, options.comm, options.timeout), store, rank,
              size, options) {}

Backend::Backend(std::shared_ptr<comm::Communicator> communicator, StorePtr store, int rank, int size,
                 backend::Options options)
    : c10d::Backend(rank, size),
      stands_in_for_gloo_(options.stands_in_for_gloo()),
      store_(std::move(store)),
      tracker_(std::make_shared<Tracker>(options.group_name)),
      timeout_(options.timeout),
      options_(std::move(options)),
      communicator_(std::move(communicator)),
      flight_log_(requested_backend(options_), name_of(rank), !options_.group_name.empty()),
      staging_(options_.avoid_record_streams, [this](const std::string& reason) {
        std::unique_lock lock(mutex_);
        const auto current = communicator_;
        lock.unlock();
        if (current) current->abort(reason);
      }) {
  init();
  register_group(communicator_, timeout_);
  if (FlightLog::is_asked_for()) {
    tracker_->set_abort_hook(kDumpHook, [name = requested_backend(options_)] { FlightLog::dump_on_failure(name); });
  }
}

Backend::~Backend() { disconnect(); }

void Backend::release_resources() { disconnect(); }

void Backend::disconnect() {
  run_unlocked([this] {
    replace_communicator(nullptr);
    tracker_->stop();
  });
}

std::shared_ptr<comm::Communicator> Backend::communicator() const {
  const std::lock_guard lock(mutex_);
  TORCH_CHECK_WITH(DistBackendError, communicator_ != nullptr,
                   options_.await_reconfigure ? "This group has no members until it is reconfigured."
                                              : "This group has been destroyed.");
  return communicator_;
}

void Backend::replace_communicator(std::shared_ptr<comm::Communicator> next) {
  staging_.drain();
  std::unique_lock lock(mutex_);
  const auto old = std::exchange(communicator_, std::move(next));
  if (communicator_) communicator_->set_timeout(timeout_);
  options_.await_reconfigure = false;
  if (old && !tracker_->in_forked_child()) final_error_ = old->error();
  lock.unlock();
}

backend::Options Backend::options() const {
  const std::lock_guard lock(mutex_);
  backend::Options copy = options_;
  copy.timeout = timeout_;
  return copy;
}

// c10d edits these and gives them to a subgroup, which must choose its own eagerness.
Backend::OptionsPtr Backend::getBackendOptions() {
  auto inherited = c10::make_intrusive<backend::Options>(options());
  inherited->comm.group.eager = false;
  return inherited;
}

void Backend::setTimeout(std::chrono::milliseconds timeout) {
  SHOAL_CHECK_ARGUMENT(timeout.count() > 0, "A timeout must be positive, but this one is ", timeout.count(), " ms.");
  const std::lock_guard lock(mutex_);
  timeout_ = timeout;
  if (communicator_) communicator_->set_timeout(timeout);
}

int Backend::name_of(int member) const {
  const std::lock_guard lock(mutex_);
  return options_.comm.names.empty() ? member : options_.comm.names[member];
}

void Backend::eagerConnectSingleDevice(at::Device /*device*/) {
  if (options().await_reconfigure || communicator()->describe().connected) return;
  c10d::BarrierOptions blocking;
  blocking.asyncOp = false;
  barrier(blocking);
}

FlightLog& Backend::flight_log() {
  if (flight_log_.is_introduced()) return flight_log_;
  std::vector<std::uint64_t> ranks(size_);
  for (int member = 0; member < size_; ++member) ranks[member] = name_of(member);
  flight_log_.introduce(pg_uid_.empty() ? tracker_->group_name() : pg_uid_, pg_desc_, std::move(ranks));
  return flight_log_;
}

Backend::CallPtr Backend::begin(const Operation& operation, at::TensorList inputs, Work::Settings settings) {
  if (settings.timeout.count() <= 0) settings.timeout = timeout_;
  return c10::make_intrusive<Work>(operation, rank_, inputs, std::move(settings), staging_, tracker_);
}

Backend::WorkPtr Backend::submit(CallPtr work, comm::Collective&& collective) {
  auto current = communicator();
  const bool on_device = work->buffers().device_copies() != nullptr;
  const bool in_callback = CallbackScope::is_open();
  std::unique_lock ordering(ordering_);
  work->number(++sequence_);
  work->record(flight_log(), Label::current(), messages_);
  const std::string origin = order_.admit();
  // A callback's call must be queued before another is admitted, or that one could overtake it unnoticed.
  if (!in_callback) ordering.unlock();
  if (work->settings().async || on_device || in_callback) {
    if (in_callback) JobQueue::extend_turn();
    std::string label(Label::current());
    label += (label.empty() || origin.empty() ? "" : ", ") + origin;
    std::unique_lock issuing(issuing_, std::defer_lock);
    if (!on_device) {
      issuing.lock();
      copy_in_turn(work, /*becomes_last=*/true);
    }
    launch(work, std::move(current), std::move(label),
           [collective = std::move(collective)](comm::Communicator& communicator, const comm::CallOptions& options,
                                                comm::Completion completion) {
             return communicator.start(collective, options, std::move(completion));
           });
    if (issuing) issuing.unlock();
    if (ordering) ordering.unlock();
    work->entry().add_stack_if_asked();
    if (!work->settings().async) work->wait(kNoTimeout);
    return hand_out(std::move(work));
  }

  staging_.drain();
  if (work->buffers().needs_copy_in()) {
    const std::lock_guard issuing(issuing_);
    copy_in_turn(work, /*becomes_last=*/false);
  }
  work->entry().add_stack_if_asked();
  try {
    const FlightEntry::Awaited awaited(work->entry());
    current->run(collective, {Label::current(), work->settings().timeout});
  } catch (...) {
    const std::exception_ptr error = current_exception_for_torch();
    work->attach(current);
    work->complete(error);
    throw_if_interrupted();
    std::rethrow_exception(error);
  }
  work->complete(nullptr);
  throw_if_interrupted();
  return hand_out(std::move(work));
}

Backend::WorkPtr Backend::submit_message(CallPtr work, int peer, const Start& start) {
  auto current = communicator();
  const std::uint64_t message = ++messages_;
  work->number(sequence_, message);
  const std::string other = peer == comm::kAnySource ? "?" : std::to_string(peer);
  work->record(flight_log(), std::to_string(rank_) + (is_receive(*work) ? "<-" : "->") + other, message);
  work->entry().add_stack_if_asked();
  if (!work->buffers().device_copies() && work->buffers().needs_copy_in()) work->buffers().copy_in();
  launch(work, std::move(current), std::string(Label::current()), start);
  return hand_out(std::move(work));
}

void Backend::launch(const CallPtr& work, std::shared_ptr<comm::Communicator> communicator, std::string label,
                     Start start) {
  work->attach(communicator);
  // A receive that nobody answers must not hold up the group's end.
  const auto tracker = is_receive(*work) ? nullptr : tracker_;
  if (tracker) tracker->open();
  const auto end = [tracker](CallPtr ended, std::exception_ptr error, int source) {
    Work::complete_async(std::move(ended), std::move(error), source);
    if (tracker) tracker->close();
  };
  const auto group_has_failed = [weak = std::weak_ptr(communicator)] {
    const auto alive = weak.lock();
    return !alive || alive->error().has_value();
  };
  // Returns what kept the call from starting, if anything.
  auto go = [work, end, communicator = std::move(communicator), start = std::move(start),
             label = std::move(label)]() -> std::exception_ptr {
    try {
      if (work->buffers().device_copies()) work->buffers().copy_in();
      work->started(start(
          *communicator, {label, work->settings().timeout}, [held = work, end](const comm::Outcome& outcome) mutable {
            end(std::move(held), outcome.error ? to_exception(*outcome.error) : nullptr, outcome.source);
          }));
      return nullptr;
    } catch (...) {
      std::exception_ptr error = current_exception_for_torch();
      end(work, error, -1);
      return error;
    }
  };
  if (const auto& copies = work->buffers().device_copies()) {
    try {
      staging_.when_on_host(copies, work->settings().timeout, group_has_failed, std::move(go));
    } catch (...) {
      end(work, std::current_exception(), -1);
      throw;
    }
    return;
  }
  staging_.drain();
  if (const std::exception_ptr error = go()) std::rethrow_exception(error);
}

void Backend::copy_in_turn(const CallPtr& work, bool becomes_last) {
  const bool needed = work->buffers().needs_copy_in();
  std::unique_lock lock(mutex_);
  const CallPtr before = needed ? last_async_.lock() : CallPtr();
  if (becomes_last) last_async_ = work;
  lock.unlock();
  if (before) {
    before->then_copy_in(work);
  } else if (needed) {
    work->buffers().copy_in();
  }
}

Backend::WorkPtr Backend::hand_out(CallPtr work) {
  if (anyone_coalesces_.load(std::memory_order_relaxed)) {
    const std::lock_guard lock(mutex_);
    if (const auto batch = coalesced_.find(std::this_thread::get_id()); batch != coalesced_.end()) {
      batch->second.push_back(work);
    }
  }
  return work;
}

// Calls never block each other's start, so coalescing only gathers their works. supportsCoalescing() stays false so
// that batch_isend_irecv returns a work for each message, as programs written for Gloo expect.
void Backend::startCoalescing() {
  const std::lock_guard lock(mutex_);
  coalesced_.try_emplace(std::this_thread::get_id());
  anyone_coalesces_ = true;
}

Backend::WorkPtr Backend::endCoalescing() {
  const std::lock_guard lock(mutex_);
  auto batch = coalesced_.extract(std::this_thread::get_id());
  TORCH_CHECK(!batch.empty(), "This thread has not started coalescing on this group.");
  anyone_coalesces_ = !coalesced_.empty();
  return as_one(std::move(batch.mapped()));
}

c10d::ErrorType Backend::getError() {
  std::unique_lock lock(mutex_);
  const auto error = communicator_ ? communicator_->error() : final_error_;
  lock.unlock();
  if (!error) return c10d::ErrorType::SUCCESS;
  return error->kind() == comm::ErrorKind::Timeout ? c10d::ErrorType::TIMEOUT : c10d::ErrorType::COMM_ERROR;
}

void Backend::abort() {
  std::unique_lock lock(mutex_);
  const auto current = communicator_;
  lock.unlock();
  if (!current || tracker_->in_forked_child()) return;
  tracker_->run_abort_hooks();
  current->abort();
}

void Backend::waitForPendingWorks() {
  run_unlocked([this] {
    tracker_->wait_until_idle();
    if (interrupted()) abort();
  });
  throw_if_interrupted();
}

void Backend::shutdown() {
  waitForPendingWorks();
  disconnect();
  throw_if_interrupted();
}

void Backend::prepare_for_exit(bool failing) {
  if (tracker_->in_forked_child()) return;
  if (failing && !tracker_->idle()) abort();
  waitForPendingWorks();
}

void Backend::registerOnCompletionHook(Tracker::CompletionHook&& hook) {
  tracker_->set_completion_hook(std::move(hook));
  // c10d's hasHooks() looks only at whether this is set.
  onCompletionHook_ = [](const std::shared_ptr<c10d::WorkInfo>& /*info*/) {};
}

void Backend::registerAbortHook(std::int64_t id, std::function<void()> hook) {
  tracker_->set_abort_hook(id, std::move(hook));
}

void Backend::unregisterAbortHook(std::int64_t id) { tracker_->erase_abort_hook(id); }

}  // namespace shoal::backend
