#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace shoal::comm {

/// Guards the few tables that belong to the whole process. fork() holds it, so a child finds them consistent.
std::mutex& process_mutex();

/// Remembers which process made an object. A forked child has a copy of the object but none of its threads or
/// descriptors, and must leave it alone.
class OwnerProcess {
 public:
  OwnerProcess();
  bool is_this_process() const;

 private:
  std::uint32_t forks_;
};

/// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  /// For one that a forked child is meant to have too.
  explicit Descriptor(int inheritable) : fd_(inheritable) {}
  /// Takes what `open` returns. If that is negative, the object is empty and errno is as `open` left it. A forked child
  /// closes it at once, or peers would not see this process die. No thread can fork while `open` runs.
  static Descriptor from(const std::function<int()>& open);
  static std::vector<Descriptor> from_each(const std::function<std::vector<int>()>& open);
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)), only_in_(other.only_in_) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(only_in_, other.only_in_);
    return *this;
  }
  ~Descriptor();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
  std::optional<OwnerProcess> only_in_;
};

/// Throws std::system_error for errno.
[[noreturn]] void throw_errno(const std::string& action);

/// Starts a thread with all signals blocked, so that they reach the program's own threads.
std::thread start_thread(const char* name, std::function<void()> body);
/// For a thread that works in short bursts beside computation. From Linux 6.12 on it then gets a core as soon as it
/// wakes, but no greater share of it.
void ask_for_short_slices();

void fill_random(void* data, std::size_t bytes);
std::string machine_name();
/// Empty if it is not set.
std::string environment_value(const char* name);

/// Raises the soft limit on descriptors, as far as the hard limit allows, to leave room for `count` more.
void make_room_for_descriptors(std::size_t count);

}  // namespace shoal::comm
