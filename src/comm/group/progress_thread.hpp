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

  bool is_current() const { return thread_.get_id() == std::this_thread::get_id(); }

  /// For once the body has been told to end. On the thread itself, this leaves it to end by itself.
  void finish() {
    if (is_current()) {
      thread_.detach();
    } else if (thread_.joinable()) {
      thread_.join();
    }
  }

 private:
  std::thread thread_;
};

}  // namespace shoal::comm
