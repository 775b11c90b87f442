#pragma once

#include <mutex>

namespace shoal::comm {

using Lock = std::unique_lock<std::mutex>;

/// Releases `lock` for as long as `action` runs.
template <class Action>
auto unlocked(Lock& lock, Action action) {
  struct Relock {
    Lock& lock;
    ~Relock() { lock.lock(); }
  };
  lock.unlock();
  const Relock relock{lock};
  return action();
}

}  // namespace shoal::comm
