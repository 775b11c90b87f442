#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "comm/faults/health.hpp"
#include "shoal/comm/request.hpp"

namespace shoal::comm {

class PointToPoint;

/// A plain copy would share its text by a count that ThreadSanitizer cannot see, and draw a false report.
inline Error copy_of(const Error& error) { return {error.kind(), error.what(), error.culprits()}; }

struct Request::State {
  State(std::weak_ptr<Health> health, Completion completion)
      : health(std::move(health)), completion(std::move(completion)) {}

  /// Runs and drops the completion, then lets waiters go.
  void finish(Outcome result);
  /// Returns false at the deadline. With `timed`, a message's timeout counts.
  bool wait_until(Instant deadline, bool timed);
  void note_wait(bool timed) const;

  const std::weak_ptr<Health> health;
  // Of a send or receive.
  std::weak_ptr<PointToPoint> messages;
  std::uint64_t number = 0;
  std::optional<int> peer;

  Completion completion;
  Outcome outcome;
  std::atomic<bool> done{false};
  std::mutex mutex;
  std::condition_variable changed;
};

}  // namespace shoal::comm
