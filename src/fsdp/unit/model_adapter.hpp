#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <span>

#include "shoal/fsdp/shard.hpp"

namespace shoal::fsdp {

/// What a language adds to a unit. The defaults suit shards that are plain tensors. Calls come on the caller's thread
/// or one of autograd's, and may throw.
class ModelAdapter {
 public:
  virtual ~ModelAdapter() = default;

  /// Sets `parameter` and `local` of each shard to the tensors that the model holds now. The engine reads
  /// requires_grad and grad from `parameter`, and adopts a `local` that has moved by re-pointing it.
  virtual void refresh(std::span<Shard> /*shards*/) {}

  /// The engine will not read `parameter` again before the next refresh, so the adapter may take it back.
  virtual void rest(std::span<Shard> /*shards*/) {}

  /// Makes the model use the unit's whole parameters, or its shards again. After a backward that threw, the latter
  /// may come from a destructor, on a thread that holds the interpreter's lock.
  virtual void expose(bool /*whole*/) {}

  /// Makes what is stored in the grad of shard `index`. It must alias `local`.
  virtual at::Tensor wrap_gradient(std::size_t /*index*/, const at::Tensor& local) { return local; }

  /// The local tensor of a grad that wrap_gradient did not make.
  virtual at::Tensor unwrap_gradient(const at::Tensor& gradient) { return gradient; }

  /// Whether the user has no way left to reach `wrapped`, a result of wrap_gradient, so that it can serve again. The
  /// engine holds one reference to `wrapped` and one to `local`, and checks for views of the storage itself.
  virtual bool is_unreachable(const at::Tensor& wrapped, const at::Tensor& /*local*/) {
    return wrapped.use_count() == 2 && wrapped.storage().use_count() == 1;
  }
};

}  // namespace shoal::fsdp
