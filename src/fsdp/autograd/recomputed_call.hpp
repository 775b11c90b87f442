#pragma once

#include <cstdint>
#include <optional>
#include <utility>

namespace shoal::fsdp {

/// Marks the forward of an autograd node whose backward runs the same code again. That node needs every unit that the
/// code has touched, all at once.
class RecomputedCall {
 public:
  explicit RecomputedCall(std::uint64_t node) : outer_(std::exchange(node_, node)) {}
  ~RecomputedCall() { node_ = outer_; }
  RecomputedCall(const RecomputedCall&) = delete;
  RecomputedCall& operator=(const RecomputedCall&) = delete;

  /// Autograd's next number as the call that this thread is in began. Its node has that one, or a higher.
  static std::optional<std::uint64_t> node() { return node_; }

 private:
  static inline thread_local std::optional<std::uint64_t> node_;
  std::optional<std::uint64_t> outer_;
};

}  // namespace shoal::fsdp
