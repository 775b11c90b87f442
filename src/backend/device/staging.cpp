#include "backend/device/staging.hpp"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "backend/runtime/interpreter.hpp"
#include "backend/runtime/refusal.hpp"
#include "shoal/backend/record_streams.hpp"

namespace shoal::backend {
namespace {

using StagingClock = std::chrono::steady_clock;

bool avoid_record_streams_from_environment() {
  const std::string value = comm::environment_value("SHOAL_AVOID_RECORD_STREAMS");
  SHOAL_CHECK_ARGUMENT(value.empty() || value == "0" || value == "1", "SHOAL_AVOID_RECORD_STREAMS is \"", value,
                       "\", but must be 0 or 1.");
  return value == "1";
}

/// Returns what went wrong, if anything. It polls because an event's own wait has no deadline.
std::optional<std::string> wait_for_device(const DeviceCopies& copies, std::chrono::milliseconds timeout,
                                           const std::function<bool()>& group_has_failed) {
  constexpr std::chrono::microseconds kSpin(200);
  constexpr std::chrono::microseconds kLongestNap(1000);
  const auto began = StagingClock::now();
  try {
    while (!copies.on_host()) {
      const auto waited = std::chrono::duration_cast<std::chrono::microseconds>(StagingClock::now() - began);
      if (std::chrono::duration_cast<std::chrono::milliseconds>(waited) >= timeout) {
        return c10::str(copies.device(), " did not finish the kernels ahead of a call within ", timeout.count(), " ms");
      }
      if (waited < kSpin) {
        std::this_thread::yield();
      } else {
        if (group_has_failed()) return "its group had already failed";
        std::this_thread::sleep_for(std::min(waited / 16, kLongestNap));
      }
    }
  } catch (const c10::Error& error) {
    return c10::str(copies.device(), " failed: ", error.what_without_backtrace());
  }
  return std::nullopt;
}

}  // namespace

Staging::Staging(std::optional<bool> avoid_record_streams, std::function<void(const std::string&)> abort)
    : avoid_record_streams_(avoid_record_streams ? *avoid_record_streams : avoid_record_streams_from_environment()),
      abort_(std::move(abort)) {}

std::shared_ptr<DeviceCopies> Staging::begin(c10::Device device, bool prefers_hold) {
  SHOAL_CHECK_ARGUMENT(!device.is_meta(), "A tensor on the meta device has no data to communicate.");
  const bool hold = AvoidRecordStreams::current().value_or(prefers_hold || avoid_record_streams_);

  const std::lock_guard lock(mutex_);
  auto found = std::ranges::find(streams_, device, [](const CopyStreams& pair) { return pair.to_host.device(); });
  if (found == streams_.end()) {
    const c10::impl::VirtualGuardImpl runtime(device.type());
    const auto stream = [&] { return runtime.getStreamFromGlobalPool(device, /*isHighPriority=*/true); };
    found = streams_.insert(found, {stream(), stream()});
  }
  used_.store(true, std::memory_order_release);
  return std::make_shared<DeviceCopies>(*found, hold);
}

void Staging::when_on_host(std::shared_ptr<DeviceCopies> copies, std::chrono::milliseconds timeout,
                           std::function<bool()> group_has_failed, std::function<void()> start) {
  for (const std::shared_ptr<DeviceCopies>& earlier : join_open_copies(copies)) {
    if (!copies->reads_results_of(*earlier)) continue;
    for (auto left = timeout; !earlier->ends_within(kInterruptPoll); left -= kInterruptPoll) {
      if (interrupted()) abort_("it was interrupted");
      throw_if_interrupted();
      if (left > kInterruptPoll) continue;
      abort_(c10::str("an earlier call, whose results it passed on, did not end within ", timeout.count(), " ms"));
      break;
    }
  }
  copies->copy_in();
  queue_->push([copies = std::move(copies), timeout, failed = std::move(group_has_failed), start = std::move(start),
                abort = abort_] {
    if (const auto trouble = wait_for_device(*copies, timeout, failed)) abort(*trouble);
    start();
  });
}

std::vector<std::shared_ptr<DeviceCopies>> Staging::join_open_copies(const std::shared_ptr<DeviceCopies>& copies) {
  std::vector<std::shared_ptr<DeviceCopies>> earlier;
  const std::lock_guard lock(mutex_);
  std::erase_if(open_, [&](const std::weak_ptr<DeviceCopies>& entry) {
    std::shared_ptr<DeviceCopies> alive = entry.lock();
    return !alive || earlier.emplace_back(std::move(alive))->has_ended();
  });
  open_.push_back(copies);
  return earlier;
}

}  // namespace shoal::backend
