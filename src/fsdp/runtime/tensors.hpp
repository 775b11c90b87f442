#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <cstdint>

// Tensors over memory that the engine manages. Only dense_on goes through the dispatcher.
namespace shoal::fsdp {

/// While it lives, the caller's grad mode, inference mode, autocast, dispatch modes and torch.func transforms do not
/// reach the engine's ops.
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

at::Tensor tensor_over(c10::Storage storage, c10::IntArrayRef shape, c10::ScalarType dtype);
/// A contiguous tensor over the memory of `base`, which is contiguous, from `byte_offset` on.
at::Tensor carve(const at::Tensor& base, std::int64_t byte_offset, c10::IntArrayRef shape, c10::ScalarType dtype);
/// `count` elements of a contiguous tensor, as a vector.
at::Tensor elements(const at::Tensor& base, std::int64_t first, std::int64_t count);
at::Tensor as_bytes(const at::Tensor& contiguous);
/// The same values, as the bytes of a contiguous tensor. It is a copy only where it has to be.
at::Tensor dense_on(c10::Device device, const at::Tensor& tensor);

}  // namespace shoal::fsdp
