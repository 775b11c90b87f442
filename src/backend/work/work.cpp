#include "backend/work/work.hpp"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/record_function.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <string>
#include <tuple>
#include <utility>

#include "backend/runtime/convert.hpp"
#include "backend/runtime/interpreter.hpp"
#include "shoal/backend/error.hpp"

namespace shoal::backend {
namespace {

thread_local bool on_comms_thread = false;

// Whether this reference is the last cannot be asked beforehand, since the program may drop its own at any moment.
void drop_on_comms_thread(c10::intrusive_ptr<Work> work) {
  const bool outer = std::exchange(on_comms_thread, true);
  work.reset();
  on_comms_thread = outer;
}

}  // namespace

Work::Work(const Operation& operation, int rank, at::TensorList inputs, Settings settings, Staging& staging,
           std::shared_ptr<Tracker> tracker)
    : c10d::Work(rank, operation.type, at::hasCallbacks() ? operation.title : nullptr,
                 at::hasCallbacks() ? std::optional(inputs.vec()) : std::nullopt),
      operation_(operation),
      shown_inputs_(inputs),
      settings_(std::move(settings)),
      buffers_(staging, operation.prefers_hold && !settings_.async),
      tracker_(std::move(tracker)) {}

Work::~Work() {
  if (on_comms_thread) drop_resources();
}

void Work::release_resources() { drop_resources(); }

void Work::drop_resources() {
  if (!tracker_) return;
  const std::shared_ptr<Tracker> tracker = std::move(tracker_);
  std::tuple resources(std::move(settings_.results), std::move(buffers_), std::move(next_), std::move(value_future_),
                       std::move(status_future_), std::exchange(exception_, nullptr));
  // Dropping a tensor may take Python's lock, for which comm's thread must not wait.
  if (on_comms_thread) tracker->post(Tracker::Job::InOrder, [resources = std::move(resources)] {});
}

void Work::record(FlightLog& log, std::string_view detail, std::uint64_t messages) {
  FlightLog::Call call{operation_.recorded_as, detail, {}, {}, sequence_, messages, message_ > 0, settings_.timeout};
  const at::TensorList inputs = std::exchange(shown_inputs_, {});
  const bool is_send = opType_ == c10d::OpType::SEND;
  if (operation_.shows_tensors && (message_ == 0 || is_send)) call.inputs = inputs;
  if (operation_.shows_tensors && !is_send) call.outputs = settings_.results;
  entry_ = log.record(call);
}

void Work::started(comm::Request request) {
  if (opType_ == c10d::OpType::SEND) tracker_->add_send(request);
  const std::lock_guard lock(mutex_);
  if (value_future_ || status_future_) request.start_clock();
  request_ = std::move(request);
  cv_.notify_all();
}

void Work::then_copy_in(const c10::intrusive_ptr<Work>& next) {
  std::unique_lock lock(mutex_);
  // Two threads that race to follow this call have no order between them.
  if (!outputs_are_out_ && !next_) {
    next_ = next;
    return;
  }
  lock.unlock();
  next->buffers_.copy_in();
}

void Work::settle(std::exception_ptr error) {
  try {
    if (!error) buffers_.copy_out();
    if (const auto& copies = buffers_.device_copies(); copies && !error) {
      const c10::Device device = copies->device();
      copies->copy_back([&] { result_stream_ = c10::impl::VirtualGuardImpl(device.type()).getStream(device); });
    }
    std::unique_lock lock(mutex_);
    outputs_are_out_ = true;
    const auto next = std::move(next_);
    lock.unlock();
    if (next) next->buffers_.copy_in();
  } catch (const std::exception& failure) {
    error = std::current_exception();
    abort_group(std::string("it could not copy a tensor: ") + failure.what());
  }
  if (error) {
    if (buffers_.device_copies()) buffers_.device_copies()->abandon();
    const auto communicator = communicator_.lock();
    const auto failure = communicator ? communicator->error() : std::nullopt;
    const bool timed_out = failure && failure->kind() == comm::ErrorKind::Timeout;
    status_ = timed_out ? c10d::WorkResult::TIMEOUT : c10d::WorkResult::COMM_ERROR;
    if (failure) tracker_->run_abort_hooks();
  }
  ended_ = Clock::now();
  if (!error) entry_.mark_completed(ended_ - began_);
  finish(std::move(error));
}

void Work::complete(std::exception_ptr error) {
  const bool failed = error != nullptr;
  settle(std::move(error));
  if (failed) return;  // The call before it may still be about to copy its inputs.
  buffers_.release();
  if (tracker_->has_completion_hook()) {
    tracker_->post(Tracker::Job::InOrder,
                   [work = c10::intrusive_ptr<Work>::reclaim_copy(this)] { work->report_completion(); });
  }
}

void Work::complete_async(c10::intrusive_ptr<Work> work, std::exception_ptr error, int source) {
  work->source_ = source;
  work->settle(std::move(error));
  std::unique_lock lock(work->mutex_);
  const bool futures_are_owed = work->value_is_owed_ || work->status_is_owed_;
  lock.unlock();
  const std::shared_ptr<Tracker> tracker = work->tracker_;
  if (tracker->has_completion_hook()) tracker->post(Tracker::Job::InOrder, [work] { work->report_completion(); });
  if (!futures_are_owed) return drop_on_comms_thread(std::move(work));
  const auto kind = work->issued_by_callback_ ? Tracker::Job::UrgentFutures : Tracker::Job::Futures;
  tracker->post(kind, [work = std::move(work)] { work->mark_futures(); });
}

std::string Work::name() const {
  const std::string& group = tracker_->group_name();
  return c10::str(message_ > 0 ? "message " : "call ", message_ > 0 ? message_ : sequence_,
                  group.empty() ? "" : " of group ", group);
}

void Work::report_completion() {
  if (!isSuccess() || !tracker_->has_completion_hook()) return;
  const CallbackScope scope({}, "the completion hook of " + name());
  tracker_->run_completion_hook({opType_, sequence_, began_, ended_, ended_ - began_});
}

bool Work::wait_until_completed(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  if (completed_) return true;
  const auto began = Clock::now();
  const auto left = [&] { return timeout - std::chrono::floor<std::chrono::milliseconds>(Clock::now() - began); };
  // A call on device tensors has no request until its inputs are on the host.
  while (!cv_.wait_for(lock, kInterruptPoll, [this] { return request_ || completed_; })) {
    if (timeout != kNoTimeout && left().count() <= 0) return false;
    lock.unlock();
    if (interrupted()) abort_group("it was interrupted");
    throw_if_interrupted();
    lock.lock();
  }
  if (completed_) return true;
  const comm::Request request = *request_;
  lock.unlock();
  const FlightEntry::Awaited awaited(entry_);
  return translating_errors([&] {
    if (timeout != kNoTimeout) return request.wait_for(std::max(left(), std::chrono::milliseconds::zero()));
    if (message_ > 0) {
      request.wait();
    } else {
      Tracker::wait_for_collective(request);
    }
    return true;
  });
}

bool Work::wait(std::chrono::milliseconds timeout) {
  if (!wait_until_completed(timeout)) {
    const char* direction = opType_ == c10d::OpType::SEND ? " to rank " : " from rank ";
    const std::string report =
        c10::str("wait() timed out after ", timeout.count(), " ms, but its ", c10d::opTypeToString(opType_),
                 settings_.peer ? c10::str(direction, *settings_.peer) : "",
                 " is still running. If that has not ended ", settings_.timeout.count(), " ms after ",
                 message_ > 0 ? "a wait() with no timeout" : "it", " began, its error will name the ranks at fault.");
    throw_group_error({comm::ErrorKind::Timeout, report});
  }
  mark_futures();
  std::unique_lock lock(mutex_);
  const FuturePtr future = value_future_;
  const std::exception_ptr error = exception_;
  lock.unlock();
  if (error) {
    note_raised();
    std::rethrow_exception(error);
  }
  if (future) future->wait();  // The callback thread may be in the middle of completing it.
  synchronize();
  return true;
}

void Work::synchronize() {
  c10d::Work::synchronize();
  std::unique_lock lock(mutex_);
  if (!completed_ || exception_) return;
  const bool first = !std::exchange(released_, true);
  lock.unlock();
  if (buffers_.device_copies()) buffers_.device_copies()->join();
  if (first) buffers_.release();
}

void Work::abort() {
  if (!isCompleted()) abort_group("one of its calls was aborted");
}

void Work::abort_group(const std::string& reason) {
  if (const auto communicator = communicator_.lock()) communicator->abort(reason);
}

// Aborting a group that has failed keeps its error, and tells the ranks that wait for this one in other groups.
void Work::note_raised() {
  if (settings_.fails_alone) return;
  const auto communicator = communicator_.lock();
  if (communicator && !tracker_->in_forked_child() && communicator->error()) communicator->abort();
}

int Work::sourceRank() const {
  TORCH_CHECK(opType_ == c10d::OpType::RECV || opType_ == c10d::OpType::RECVANYSOURCE, "Only a receive has a source.");
  const std::lock_guard lock(mutex_);
  TORCH_CHECK(completed_ && !exception_, "A receive has a source only once it has succeeded. Call wait() first.");
  return source_;
}

std::vector<at::Tensor> Work::result() {
  TORCH_CHECK(isCompleted(), "A call has a result only once it is complete. Call wait() first.");
  if (const auto error = exception()) std::rethrow_exception(error);
  return results();
}

std::vector<at::Tensor> Work::results() const {
  if (settings_.result_parts == 1) return settings_.results;
  const at::AutoDispatchBelowADInplaceOrView untracked;
  return settings_.results[0].chunk(settings_.result_parts);
}

float Work::getDuration() const {
  const std::lock_guard lock(mutex_);
  TORCH_CHECK(completed_, "A call has a duration only once it is complete. Call wait() first.");
  return std::chrono::duration<float, std::milli>(ended_ - began_).count();
}

void Work::hand_out_future() {
  CallbackNames::current().note_future({tracker_, message_ > 0, message_ > 0 ? message_ : sequence_});
  if (value_future_ || status_future_) return;
  place_.push_back(next_moment());
  if (request_) request_->start_clock();
}

// Futures are made on request, so that a call that nobody asks pays nothing for them.
c10::intrusive_ptr<c10::ivalue::Future> Work::getFuture() {
  const std::lock_guard lock(mutex_);
  hand_out_future();
  if (value_future_) return value_future_;
  std::vector<c10::Device> devices;
  if (buffers_.device_copies()) devices.push_back(buffers_.device_copies()->device());
  value_future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::move(devices));
  value_is_owed_ = !completed_;
  if (completed_) mark_value(value_future_);
  return value_future_;
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFutureResult() {
  const std::lock_guard lock(mutex_);
  hand_out_future();
  if (status_future_) return status_future_;
  status_future_ = c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
  status_is_owed_ = !completed_;
  if (completed_) mark_status(status_future_);
  return status_future_;
}

void Work::mark_futures() {
  std::unique_lock lock(mutex_);
  const bool value = std::exchange(value_is_owed_, false);
  const bool status = std::exchange(status_is_owed_, false);
  if (!value && !status) return;
  const CallbackScope scope(place_, "a callback of " + name());
  lock.unlock();
  if (value) mark_value(value_future_);
  if (status) mark_status(status_future_);
}

void Work::mark_value(const FuturePtr& future) {
  if (exception_) {
    note_raised();
    future->setError(exception_);
  } else {
    const c10::OptionalStreamGuard stream(result_stream_);
    future->markCompleted(c10::IValue(results()));
  }
}

void Work::mark_status(const FuturePtr& future) { future->markCompleted(static_cast<std::int64_t>(status_)); }

}  // namespace shoal::backend
