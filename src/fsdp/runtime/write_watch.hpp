#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>
#include <memory>

/// Tells an observer of a write to a tensor on the CPU before it happens, so that it can keep the old values.
///
/// It sees every operator whose schema says that it writes, by whichever alias, and what the engine announces. It does
/// not see other threads, NumPy, compiled kernels or raw pointers. Operators that write nothing are not slowed.
namespace shoal::fsdp {

enum class Write : std::uint8_t {
  Changes,   ///< The new values may depend on the old.
  Replaces,  ///< They do not.
};

class WriteObserver {
 public:
  virtual ~WriteObserver() = default;
  /// Its own writes are not reported. What it throws reaches the writer.
  virtual void before_write(const at::Tensor& tensor, Write write) = 0;
};

/// Replaces this thread's observer. A forked child has none.
void observe_writes(std::weak_ptr<WriteObserver> observer);
/// Null also while an Unobserved lives.
std::shared_ptr<WriteObserver> write_observer();

/// For a write that no operator makes.
void announce_write(const at::Tensor& tensor, Write write);
/// For a kernel that takes the watch's place, at the dispatch key BackendSelect: announces the call and passes it on.
void announce_and_call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);

class Unobserved {
 public:
  Unobserved();
  ~Unobserved();
  Unobserved(const Unobserved&) = delete;
  Unobserved& operator=(const Unobserved&) = delete;
};

}  // namespace shoal::fsdp
