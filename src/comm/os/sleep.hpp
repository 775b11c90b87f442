#pragma once

#include <poll.h>

#include <atomic>
#include <cstdint>
#include <vector>

#include "comm/os/clock.hpp"
#include "comm/os/process.hpp"

namespace shoal::comm {

inline void relax_processor() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb" ::: "memory");
#endif
}

/// Sleeps until woken or for `limit`, unless `word` no longer holds `expected`. Works across processes.
void futex_wait(const std::atomic<std::uint32_t>& word, std::uint32_t expected, Milliseconds limit);
void futex_wake_all(const std::atomic<std::uint32_t>& word);

/// Stands for something that needs no waiting for. The kernel passes over it.
inline constexpr pollfd kReadyNow{-2, POLLIN, 0};

/// Sleeps until one of the descriptors is ready, a signal arrives, or `limit` has passed.
void wait_for_any(std::vector<pollfd>& descriptors, Milliseconds limit);

/// Wakes a thread that sleeps in wait_for_any.
class Bell {
 public:
  Bell();
  pollfd to_poll() const { return {event_.get(), POLLIN, 0}; }
  void ring() const;
  void silence() const;

 private:
  Descriptor event_;
};

}  // namespace shoal::comm
