#pragma once

#include <functional>
#include <memory>
#include <thread>
#include <utility>

#include "comm/os/process.hpp"

namespace shoal::comm {

/// A thread that starts on first need. It keeps its group alive, because a completion that it runs may destroy the
/// communicator.
class ProgressThread {
 public:
  void ensure_running(const char* name, const std::weak_ptr<void>& group, std::function<void()> body) {
    if (thread_.joinable()) return;
    thread_ = start_thread(name, [owner = group.lock(), body = std::move(body)] {
      ask_for_short_slices();
      body();
    });
  }

  /// For once the body has been told to end. On the thread itself, or if it may be waiting for the caller, this
  /// leaves it to end by itself.
  void finish(bool can_wait = true) {
    if (!thread_.joinable()) return;
    if (can_wait && thread_.get_id() != std::this_thread::get_id()) {
      thread_.join();
    } else {
      thread_.detach();
    }
  }

 private:
  std::thread thread_;
};

}  // namespace shoal::comm
