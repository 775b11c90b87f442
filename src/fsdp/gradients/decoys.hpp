#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <vector>

#include "fsdp/gradients/gradients.hpp"

namespace shoal::fsdp {

/// Stands in, outside backward, for a gradient that is on the parameter's other tensor.
///
/// Reduced gradients are in the shards. Code that looked for them on the whole parameters would find none and silently
/// do nothing: an optimizer that was built on those, or a zero_grad inside forward. A decoy throws when it is read, and
/// setting it to none clears the real gradient.
class Decoys {
 public:
  explicit Decoys(Gradients& gradients);

  /// Gives a decoy to each whole parameter whose gradient is elsewhere. They must have been taken. Before a
  /// backward, a loss may add to it by hand, which `takes_sums` lets the adapter allow.
  void show(bool takes_sums = false);
  /// Puts zeros in the place of a decoy. What is added to them joins the gradient in the shard at the next reduction.
  void open(std::size_t parameter);
  /// The other way round, for a language in which an optimizer's zero_grad cannot be seen otherwise: gives one to each
  /// shard whose gradient waits for a sync. It comes before show().
  void show_on_shards();
  /// Removes the decoys, and clears the gradients of those that the user has removed. Any other grad of a whole
  /// parameter is one for the next reduction, with `takes_gradients` or if one is owed. Otherwise it throws, and drops
  /// that.
  void take(bool takes_gradients = false);
  /// Runs `action`, which changes gradients, between take() and show(), if decoys are being shown.
  void without(c10::function_ref<void()> action);
  /// Only remove the decoys: that of one parameter, or all.
  void hide(std::size_t parameter);
  void drop();

 private:
  enum class Shown : std::uint8_t { Nothing, Decoy, Unsynced };
  /// The grad that a shard had while more waited for a sync.
  struct ShardGradient {
    at::Tensor tensor;
    std::int64_t version = 0;
    bool is_decoy = false;
  };

  const at::Tensor& decoy_of(std::size_t parameter);
  bool is_decoy(std::size_t parameter, const at::Tensor& grad) const;
  void take_from_shards();

  Gradients& gradients_;
  /// For each parameter. They are made once.
  std::vector<at::Tensor> tensors_;
  std::vector<at::Tensor> summands_;
  std::vector<Shown> shown_;
  std::vector<ShardGradient> on_shards_;
  bool is_showing_ = false;
  bool takes_sums_ = false;
};

}  // namespace shoal::fsdp
