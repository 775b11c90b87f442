#pragma once

#include <mutex>
#include <set>
#include <vector>

#include "comm/faults/monitor.hpp"

namespace shoal::comm {

/// One rank's monitors in a job: that of its first group, and those of the subgroups with connections of their own.
/// What the program learns in one group bears on all of them.
class MonitorSet {
 public:
  void add(Monitor& monitor) {
    const std::lock_guard lock(mutex_);
    monitors_.push_back(&monitor);
    monitor.learn({learnt_.begin(), learnt_.end()});
  }

  void remove(Monitor& monitor) {
    const std::lock_guard lock(mutex_);
    std::erase(monitors_, &monitor);
  }

  /// These do for all monitors what Monitor's methods do for one.
  void learn(const std::vector<int>& lost) {
    const std::lock_guard lock(mutex_);
    learnt_.insert(lost.begin(), lost.end());
    for (Monitor* monitor : monitors_) monitor->learn(lost);
  }

  void halt(const Fault& cause, bool relayed) {
    learn(cause.culprits);
    const std::lock_guard lock(mutex_);
    for (Monitor* monitor : monitors_) monitor->halt(cause, relayed);
  }

 private:
  std::mutex mutex_;
  std::vector<Monitor*> monitors_;
  std::set<int> learnt_;
};

}  // namespace shoal::comm
