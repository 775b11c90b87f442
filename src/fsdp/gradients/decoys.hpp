#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "fsdp/gradients/gradients.hpp"

namespace shoal::fsdp {

/// Stands in for the gradients of a unit's whole parameters, outside backward.
///
/// The gradients are in the shards. Code that looked for them on the whole parameters would find none and silently do
/// nothing: an optimizer that was built on those, or a zero_grad inside forward. A decoy throws when it is read, and
/// setting it to none clears the real gradient.
class Decoys {
 public:
  explicit Decoys(Gradients& gradients);

  /// Gives a decoy to each whole parameter that has a gradient. They must have been taken.
  void show();
  /// Removes the decoys, and clears the gradients of those that the user has removed. Throws if a whole parameter has
  /// any other grad, which it drops.
  void take();
  /// Removes the decoys, and any other grad of the whole parameters.
  void drop();

 private:
  Gradients& gradients_;
  /// For each parameter. They are made once.
  std::vector<at::Tensor> tensors_;
  std::vector<bool> shown_;
};

}  // namespace shoal::fsdp
