#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/core/Stream.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include <chrono>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backend/runtime/flight_log.hpp"
#include "backend/runtime/torch_versions.hpp"
#include "backend/work/buffers.hpp"
#include "backend/work/call_order.hpp"
#include "backend/work/tracker.hpp"
#include "shoal/comm/communicator.hpp"

namespace shoal::backend {

/// A kind of call.
struct Operation {
  c10d::OpType type;
  /// Its name in the profiler.
  const char* title;
  /// Its name in the flight recorder, which is the one that torch gives Gloo's.
  std::string_view recorded_as;
  /// See Staging::begin. It applies to the blocking form.
  bool prefers_hold = false;
  /// Whether the flight recorder shows its tensors. torch's analysis takes shapes that differ by rank for a fault.
  bool shows_tensors = true;
};

/// One call, from the declaration of its tensors to the delivery of its result.
class Work final : public c10d::Work {
 public:
  struct Settings {
    bool async = true;
    std::chrono::milliseconds timeout{};
    /// What result() and the future give.
    std::vector<at::Tensor> results;
    /// For a message, the other end's rank in the job.
    std::optional<int> peer;
    /// Whether the group outlives this call's failure for a lost rank.
    bool fails_alone = false;
    /// Into how many parts result() and the future cut the only result, along its first dimension.
    int result_parts = 1;
  };

  /// `inputs` is only shown, to the profiler and by record(). It must last until then, and `operation` for ever.
  Work(const Operation& operation, int rank, at::TensorList inputs, Settings settings, Staging& staging,
       std::shared_ptr<Tracker> tracker);
  ~Work() override;
  /// Runs in the destructor's place while a weak reference remains, such as the group's to its latest call.
  void release_resources() override;

  Buffers& buffers() { return buffers_; }
  const Settings& settings() const { return settings_; }
  /// `message` counts this rank's messages from 1, and is 0 for a collective.
  void number(std::uint64_t sequence, std::uint64_t message = 0) {
    sequence_ = sequence;
    message_ = message;
  }

  /// Enters the call in the flight recorder, once it has its number. `messages` are all that this rank has issued.
  void record(FlightLog& log, std::string_view detail, std::uint64_t messages);
  const FlightEntry& entry() const { return entry_; }

  /// Says where the call will run, before it is started.
  void attach(const std::shared_ptr<comm::Communicator>& communicator) { communicator_ = communicator; }
  void started(comm::Request request);
  /// Has the inputs of `next` copied in once this call's outputs are out, which may be now.
  void then_copy_in(const c10::intrusive_ptr<Work>& next);
  /// Ends a call that blocked its caller.
  void complete(std::exception_ptr error);
  /// Ends an asynchronous call, on comm's thread.
  static void complete_async(c10::intrusive_ptr<Work> work, std::exception_ptr error, int source);

  bool wait(std::chrono::milliseconds timeout) override;
  void synchronize() override;
  void abort() override;
  int sourceRank() const override;
  std::vector<at::Tensor> result() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override;
  bool hasFutureResult() const SHOAL_OVERRIDE_IF_NEW { return true; }
  float getDuration() const override;
  std::uint64_t getSequencenumber() const override { return sequence_; }
  std::chrono::milliseconds getTimeout() const SHOAL_OVERRIDE_IF_NEW { return settings_.timeout; }

 private:
  using Clock = std::chrono::steady_clock;
  using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

  void drop_resources();
  void settle(std::exception_ptr error);
  bool wait_until_completed(std::chrono::milliseconds timeout);
  /// Completes the futures that were handed out before the call ended, unless another thread has begun to.
  void mark_futures();
  /// Needs the mutex. Nobody can tell when a future is waited for, so a message's timeout counts from here.
  void hand_out_future();
  /// For when the program gets this call's error.
  void note_raised();
  std::string name() const;
  std::vector<at::Tensor> results() const;
  void mark_value(const FuturePtr& future);
  void mark_status(const FuturePtr& future);
  void report_completion();
  void abort_group(const std::string& reason);

  const Operation& operation_;
  at::TensorList shown_inputs_;
  FlightEntry entry_;
  Settings settings_;
  Buffers buffers_;
  std::shared_ptr<Tracker> tracker_;
  std::weak_ptr<comm::Communicator> communicator_;
  std::uint64_t sequence_ = 0;
  std::uint64_t message_ = 0;
  const bool issued_by_callback_ = Tracker::on_callback_thread();
  Clock::time_point began_ = Clock::now();
  Clock::time_point ended_;
  int source_ = -1;
  c10d::WorkResult status_ = c10d::WorkResult::SUCCESS;
  /// For device tensors, the stream that copies the results.
  std::optional<c10::Stream> result_stream_;

  // Guarded by mutex_.
  std::optional<comm::Request> request_;
  Place place_ = CallbackScope::current_place();  // Of its callbacks, once it has a future.
  bool outputs_are_out_ = false;
  bool released_ = false;
  c10::intrusive_ptr<Work> next_;
  FuturePtr value_future_;
  FuturePtr status_future_;
  bool value_is_owed_ = false;
  bool status_is_owed_ = false;
};

/// Several calls as one. It is complete when all are, and fails if any does. Its results are by default theirs.
c10::intrusive_ptr<c10d::Work> as_one(std::vector<c10::intrusive_ptr<c10d::Work>> parts, at::TensorList results = {});

}  // namespace shoal::backend
