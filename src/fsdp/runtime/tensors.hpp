#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <cstdint>
#include <string>

// Tensors over memory that the engine manages. None of this goes through the dispatcher.
namespace shoal::fsdp {

/// While it lives, the caller's grad mode, inference mode, autocast and dispatch modes do not reach the engine's ops.
class PlainOps {
 public:
  PlainOps();
  ~PlainOps();
  PlainOps(const PlainOps&) = delete;
  PlainOps& operator=(const PlainOps&) = delete;

  /// Whether this thread's ops are the engine's own.
  static bool active();

 private:
  c10::InferenceMode inference_{false};
  c10::NoGradGuard no_grad_;
  c10::impl::ExcludeDispatchKeyGuard excluded_;
};

std::int64_t bytes_of(std::int64_t numel, c10::ScalarType dtype);

/// A contiguous tensor over the memory of `base`, which is contiguous, from `byte_offset` on.
at::Tensor carve(const at::Tensor& base, std::int64_t byte_offset, c10::IntArrayRef shape, c10::ScalarType dtype);
/// `count` elements of a contiguous tensor, as a vector.
at::Tensor elements(const at::Tensor& base, std::int64_t first, std::int64_t count);
at::Tensor as_bytes(const at::Tensor& contiguous);

/// The first elements of `base` in a storage object of their own, so that saving them does not save their neighbours.
at::Tensor isolate(const at::Tensor& base, c10::IntArrayRef shape);

/// A tensor with no data yet, to be given to attach() or withdraw().
at::Tensor make_placeholder(c10::IntArrayRef shape, c10::ScalarType dtype, c10::Device device);
/// Points a placeholder tensor's storage, and so all its views, into `base`.
void attach(const at::Tensor& placeholder, const at::Tensor& base, std::int64_t byte_offset);
/// Takes the data away again. Any access then throws `message`.
void withdraw(const at::Tensor& placeholder, const std::string& message);

/// Gives `tensor` the data, dtype and device of `source`, keeping its identity. Unlike set_data, works across devices.
void repoint(const at::Tensor& tensor, const at::Tensor& source);

}  // namespace shoal::fsdp
