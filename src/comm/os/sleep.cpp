#include "comm/os/sleep.hpp"

#include <linux/futex.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <ctime>

namespace shoal::comm {

void futex_wait(const std::atomic<std::uint32_t>& word, std::uint32_t expected, Milliseconds limit) {
  const timespec relative{limit.count() / 1000, limit.count() % 1000 * 1'000'000};
  syscall(SYS_futex, &word, FUTEX_WAIT, expected, &relative, nullptr, 0);
}

void futex_wake_all(const std::atomic<std::uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void wait_for_any(std::vector<pollfd>& descriptors, Milliseconds limit) {
  const bool any_ready = std::ranges::count(descriptors, kReadyNow.fd, &pollfd::fd) > 0;
  poll(descriptors.data(), descriptors.size(), any_ready ? 0 : static_cast<int>(limit.count()));
  for (pollfd& descriptor : descriptors) {
    if (descriptor.fd == kReadyNow.fd) descriptor.revents = descriptor.events;
  }
}

Bell::Bell() : event_(Descriptor::from([] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); })) {
  if (!event_) throw_errno("making an eventfd");
}

void Bell::ring() const { eventfd_write(event_.get(), 1); }

void Bell::silence() const {
  eventfd_t rings = 0;
  eventfd_read(event_.get(), &rings);
}

}  // namespace shoal::comm
