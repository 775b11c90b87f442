#pragma once

#include <c10/core/Device.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "backend/device/device_copies.hpp"
#include "backend/runtime/job_queue.hpp"

namespace shoal::backend {

/// A group's way for device tensors: the streams that copy them, and a thread that starts each call once its inputs
/// have reached the host, so that the caller does not wait for the device. Both are made on first use.
class Staging {
 public:
  /// `avoid_record_streams` is the group's default; if empty it is read from SHOAL_AVOID_RECORD_STREAMS. `abort` fails
  /// the group with a reason, and is called, before a call's `start`, if its device breaks or stalls.
  Staging(std::optional<bool> avoid_record_streams, std::function<void(const std::string&)> abort);
  /// Starts the calls that are still queued.
  ~Staging() { queue_->stop(); }
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  /// The one place where a call's protection is chosen: by this thread's AvoidRecordStreams if there is one; else it
  /// holds if `prefers_hold`, which blocking all-gathers and reduce-scatters set; else by the group's default.
  std::shared_ptr<DeviceCopies> begin(c10::Device device, bool prefers_hold);

  /// Queues the copies to the host, and returns. `start` runs on the staging thread once they are done,
  /// after the `start` of every earlier call. It must not throw. Only a call that reads the results of one that is
  /// still running blocks here, until that has ended.
  void when_on_host(std::shared_ptr<DeviceCopies> copies, std::chrono::milliseconds timeout,
                    std::function<bool()> group_has_failed, std::function<void()> start);

  /// Returns once every earlier call has been started. A call on CPU tensors does this first, to keep its turn.
  void drain() const {
    if (used_.load(std::memory_order_acquire)) queue_->wait_for_earlier_jobs();
  }

 private:
  /// Adds `copies` to those that have not ended, and returns the others.
  std::vector<std::shared_ptr<DeviceCopies>> join_open_copies(const std::shared_ptr<DeviceCopies>& copies);

  bool avoid_record_streams_;
  std::function<void(const std::string&)> abort_;
  std::mutex mutex_;
  std::vector<CopyStreams> streams_;
  std::vector<std::weak_ptr<DeviceCopies>> open_;
  const std::shared_ptr<JobQueue> queue_ = std::make_shared<JobQueue>(JobQueue::Order::Strict);
  std::atomic<bool> used_ = false;
};

}  // namespace shoal::backend
