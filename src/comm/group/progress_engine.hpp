#pragma once

#include <chrono>

#include "comm/os/clock.hpp"
#include "shoal/comm/request.hpp"

namespace shoal::comm {

/// What sees asynchronous calls through, on a progress thread.
///
/// To wake that thread, and to be woken by it, takes many times as long as a small call. So a caller that waits for a
/// call of its own does the work itself where it can. While callers wait *promptly* after they start their calls, the
/// thread *dozes*: a new call does not wake it, and it looks for work by itself every so often.
class ProgressEngine {
 public:
  static constexpr std::chrono::microseconds kPrompt{200};
  static constexpr Milliseconds kDoze{1};

  /// For the thread that started the call. It may return before the call has ended.
  virtual void progress(Request::State& request, Instant deadline) = 0;
  /// Says that someone waits for the progress thread to end the call. With `timed`, a message's timeout begins to
  /// count.
  virtual void note_wait(const Request::State& request, bool timed) = 0;

 protected:
  ~ProgressEngine() = default;
};

}  // namespace shoal::comm
