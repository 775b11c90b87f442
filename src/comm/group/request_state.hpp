#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "comm/faults/health.hpp"
#include "shoal/comm/request.hpp"

namespace shoal::comm {

struct Request::State {
  State(std::weak_ptr<Health> health, Completion completion)
      : health(std::move(health)), completion(std::move(completion)) {}

  /// Runs and drops the completion, then lets waiters go.
  void finish(Outcome result);

  const std::weak_ptr<Health> health;
  std::optional<int> peer;  // Of a send or receive.
  Completion completion;
  Outcome outcome;
  std::atomic<bool> done{false};
  std::mutex mutex;
  std::condition_variable changed;
};

}  // namespace shoal::comm
