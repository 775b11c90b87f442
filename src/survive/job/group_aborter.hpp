#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <chrono>
#include <functional>
#include <mutex>

#include "survive/job/keeper_client.hpp"

namespace shoal::survival {

/// Ends the calls of a run that has met a fault, so that its function throws. It has the thread that listens to the
/// keeper, which lasts as long as the process, so neither of the two may ever be destroyed.
class GroupAborter {
 public:
  /// What depends on the run. Both are called on any thread, and never after disarm() has returned.
  struct Run {
    /// Ends what waits elsewhere than in a group of Shoal's.
    std::function<void()> abort;
    /// Whether there is a fault that the keeper does not know of.
    std::function<bool()> has_fault;
  };

  /// It asks has_fault once in `poll`, unless that is negative.
  GroupAborter(KeeperClient& keeper, std::chrono::milliseconds poll);

  void arm(Run run);
  void disarm() { arm({}); }
  /// Adds a backend of another kind.
  void watch(const c10::intrusive_ptr<c10d::Backend>& backend);
  /// Does nothing unless it is armed.
  void abort(bool only_for_fault = false);

 private:
  std::mutex mutex_;
  Run run_;
  c10::weak_intrusive_ptr<c10d::Backend> watched_{c10::intrusive_ptr<c10d::Backend>()};
};

}  // namespace shoal::survival
