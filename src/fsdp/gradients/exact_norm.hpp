#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "shoal/backend/group.hpp"

namespace shoal::fsdp {

/// A norm whose bits do not depend on how the elements are divided among ranks or tensors.
///
/// Each element's power is rounded to 24 bits, and added as an integer to a bin for its exponent. Integers add up alike
/// in any order. A bin holds 2^39 elements.
class ExactNorm {
 public:
  /// It is finite.
  explicit ExactNorm(double norm_type);

  /// A collective on `groups`, whose ranks have other parts. The tensors are on the CPU.
  void add(std::span<const at::Tensor> locals, std::span<const Group> groups);
  double value() const;

 private:
  double norm_type_;
  at::Tensor bins_;
};

}  // namespace shoal::fsdp
