#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "comm/faults/health.hpp"
#include "comm/group/progress_engine.hpp"
#include "comm/os/process.hpp"
#include "shoal/comm/request.hpp"

namespace shoal::comm {

/// A plain copy would share its text by a count that ThreadSanitizer cannot see, and draw a false report.
inline Error copy_of(const Error& error) { return {error.kind(), error.what(), error.culprits()}; }

struct Request::State {
  State(std::weak_ptr<Health> health, std::weak_ptr<ProgressEngine> engine, Completion completion)
      : health(std::move(health)), engine(std::move(engine)), completion(std::move(completion)) {}

  /// Runs and drops the completion, then lets waiters go.
  void finish(Outcome result);
  /// Returns false at the deadline. With `timed`, a message's timeout counts.
  bool wait_until(Instant deadline, bool timed);
  void note_wait(bool timed) const;
  /// Null if there is nothing left for it to do, and in a forked child.
  std::shared_ptr<ProgressEngine> busy_engine() const;
  bool is_fresh() const { return Clock::now() - started < ProgressEngine::kPrompt; }

  const std::weak_ptr<Health> health;
  const std::weak_ptr<ProgressEngine> engine;
  const Instant started = Clock::now();
  const std::thread::id starter = std::this_thread::get_id();
  const OwnerProcess owner_process;
  // Of a send or receive.
  std::uint64_t number = 0;
  std::optional<int> peer;

  Completion completion;
  Outcome outcome;
  std::atomic<bool> done{false};
  std::mutex mutex;
  std::condition_variable changed;
};

}  // namespace shoal::comm
