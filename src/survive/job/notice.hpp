#pragma once

#include <functional>
#include <thread>

namespace shoal::survival {

/// While it lives, SIGTERM is *notice*: the process goes on until the run has handed its state to another host.
///
/// The signal has its usual effect after all if that has not happened in time, if the job has failed, or when this
/// object ends. It changes nothing in a program that has a handler of its own, or sets one later.
class Notice {
 public:
  /// Another thread calls `has_failed`.
  explicit Notice(std::function<bool()> has_failed);
  ~Notice();
  Notice(const Notice&) = delete;
  Notice& operator=(const Notice&) = delete;

  static bool has_come();
  /// Ends the process as SIGTERM would have.
  [[noreturn]] static void leave();

 private:
  std::jthread watcher_;
};

}  // namespace shoal::survival
