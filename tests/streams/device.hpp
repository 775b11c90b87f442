#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include <cstddef>
#include <mutex>
#include <string>
#include <vector>

#include "streams/timeline.hpp"

/// A PrivateUse1 device that computes on the CPU and reports what could go wrong on a GPU. See Timeline.
namespace shoal::sim {

inline c10::Device device() { return {c10::kPrivateUse1, 0}; }

c10::Stream current_stream();
/// A stream that nothing else has.
c10::Stream new_stream();
/// Makes `waiter` wait for all that is queued on `source`.
void wait_stream(c10::Stream waiter, c10::Stream source);

/// Waits for the device, and returns the races found since the last call.
std::vector<std::string> take_races();
/// The memory that the allocator cannot hand out.
std::size_t bytes_in_use();

/// While it lives, no query of an event finds the device any further, as if a long kernel were running.
class Stall {
 public:
  Stall();
  ~Stall();
  Stall(const Stall&) = delete;
  Stall& operator=(const Stall&) = delete;
};

/// The device's timeline, with other threads locked out.
class Locked {
 public:
  Locked();
  Timeline* operator->() const;

 private:
  std::unique_lock<std::recursive_mutex> lock_;
};

/// One operation on the current stream, for those who write kernels.
class Kernel {
 public:
  explicit Kernel(std::string name);
  /// Each notes the access, and returns a CPU tensor over the same memory.
  at::Tensor read(const at::Tensor& tensor) const { return access(tensor, false); }
  at::Tensor write(const at::Tensor& tensor) const { return access(tensor, true); }

 private:
  at::Tensor access(const at::Tensor& tensor, bool write) const;
  Locked timeline_;
};

}  // namespace shoal::sim
