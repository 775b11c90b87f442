#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <vector>

namespace shoal::backend {

enum class Access : std::uint8_t { Read, Write, ReadWrite };

/// One stream for each direction, so that a call's results never queue behind a later call's wait for its inputs.
struct CopyStreams {
  c10::Stream to_host;
  c10::Stream to_device;
};

/// Takes one call's device tensors to pinned memory and back, and keeps the allocator off them meanwhile.
class DeviceCopies {
 public:
  /// `hold` keeps the tensors alive until join(). Otherwise they are recorded on the streams that touch them.
  DeviceCopies(CopyStreams streams, bool hold);
  ~DeviceCopies();
  DeviceCopies(const DeviceCopies&) = delete;
  DeviceCopies& operator=(const DeviceCopies&) = delete;

  c10::Device device() const { return streams_.to_host.device(); }

  /// A contiguous pinned tensor that takes the place of `tensor`, and lives as long as this object. Its data is not
  /// there until on_host().
  at::Tensor stand_in(const at::Tensor& tensor, Access access);

  /// Whether this call reads memory that `earlier` writes.
  bool reads_results_of(const DeviceCopies& earlier) const;
  /// For a receive, which orders nothing after it: a send of other columns of its tensor may be what it waits for.
  void let_later_calls_pass() { written_.clear(); }
  /// Whether the call has queued its results or been abandoned.
  bool has_ended() const { return ended_; }
  bool ends_within(std::chrono::milliseconds timeout) const;

  /// Queues the inputs' copies behind the work on the current stream, and behind the results of calls that have ended.
  void copy_in();
  /// Whether the device has got through those copies, and so through all that came before the call.
  bool on_host() const { return copied_in_.query(); }

  /// After the call has succeeded, on any thread: queues the outputs' copies and then runs `done` with their stream
  /// current, which is where a future must be completed. Throws if the device refuses a copy.
  void copy_back(const std::function<void()>& done);

  /// In place of copy_back(), after the call has failed.
  void abandon() { end(); }

  /// After copy_back(): makes the current stream wait for the outputs, and lets go of held tensors.
  void join();

 private:
  struct Pair {
    at::Tensor device;
    at::Tensor host;
    Access access;
  };
  struct AddressRange {
    const std::byte* begin;
    const std::byte* end;
  };
  void record_streams(const Pair& pair) const;
  void end();

  CopyStreams streams_;
  bool hold_;
  c10::Event copied_in_;
  c10::Event copied_back_;
  std::vector<Pair> pairs_;
  std::vector<AddressRange> read_;
  std::vector<AddressRange> written_;

  mutable std::mutex mutex_;
  mutable std::condition_variable ending_;
  std::atomic<bool> ended_ = false;
  std::vector<Pair> held_;
};

}  // namespace shoal::backend
