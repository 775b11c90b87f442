#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "shoal/fsdp/placement.hpp"
#include "shoal/fsdp/shard.hpp"

namespace shoal::fsdp {

/// Which of a parameter's two tensors has a gradient.
enum class GradientOf : std::uint8_t { Shard, Whole };

struct LocalGradient {
  at::Tensor local;
  /// If it was a DTensor.
  std::optional<std::vector<Placement>> placements;
};

/// How a unit reaches the modules of one language. The defaults suit C++, where shards are plain tensors that no module
/// holds. Calls come on the caller's thread or one of autograd's, and may throw.
class ModelAdapter {
 public:
  virtual ~ModelAdapter() = default;

  /// Sets `parameter` and `local` of each shard to the tensors that the model holds now, and its entry of `objects` to
  /// what tells it from others that the user may put in its place. For a pass that `trains`, it first throws if the
  /// modules have gained a parameter that would get a gradient, but lies in no unit.
  virtual void refresh(std::span<Shard> /*shards*/, std::span<const void*> /*objects*/, bool /*trains*/) {}
  /// Makes the model use the unit's whole parameters, or its shards again. After a backward that threw, the latter
  /// may come from a destructor, on a thread that holds the interpreter's lock.
  virtual void expose(bool /*whole*/) {}
  /// The whole parameters have new dtypes, which their wrappers must take on.
  virtual void rewrap() {}

  /// Makes the alias of `local` that is stored in a grad. A whole parameter's is a decoy, which may call
  /// Unit::open_gradient when the user adds to it.
  virtual at::Tensor wrap_gradient(GradientOf /*holder*/, std::size_t /*index*/, const at::Tensor& local) {
    return local;
  }
  /// For a grad that the user or autograd has left. It throws if a shard's is placed otherwise than the shard.
  virtual LocalGradient unwrap_gradient(GradientOf /*holder*/, std::size_t /*index*/, const at::Tensor& gradient) {
    return {gradient};
  }
  /// Whether the user has no way left to reach `wrapped`, a shard's result of wrap_gradient, and has not given it other
  /// memory, so that it can serve again. The engine holds one reference to `wrapped` and one to `local`.
  virtual bool is_reusable(const at::Tensor& wrapped, const at::Tensor& /*local*/) {
    return wrapped.use_count() == 2 && wrapped.storage().use_count() == 1;
  }
};

}  // namespace shoal::fsdp
