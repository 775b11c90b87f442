#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace shoal::comm {

/// For data that one thread locks in every call, and others hardly ever. It takes half the atomic operations of a
/// mutex, because whoever unlocks wakes nobody.
class PolledLock {
 public:
  void lock() {
    while (held_.exchange(true, std::memory_order_acquire)) std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_{false};
};

}  // namespace shoal::comm
