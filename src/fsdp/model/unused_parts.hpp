#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <memory>
#include <span>
#include <unordered_set>
#include <vector>

#include "fsdp/schedule/scheduled_unit.hpp"

namespace shoal::fsdp {

/// Along OuterSpec::axes, a rank may not use its part of a parameter while others use theirs, as an expert may get no
/// tokens. It needs zeros for a gradient, or it would skip the parameter's decay, and its collectives in the optimizer.
class UnusedParts {
 public:
  /// The units must outlive it.
  explicit UnusedParts(std::span<const std::shared_ptr<ScheduledUnit>> units);

  /// Their gradients were dropped after a step inside this backward.
  void note_stepped(const std::vector<at::Tensor>& shards);
  void forget_stepped() { stepped_.clear(); }
  /// A collective, after a backward.
  void give_zeros() const;

 private:
  struct Part {
    ScheduledUnit* unit = nullptr;
    std::size_t piece = 0;
  };
  struct Axis {
    Group group;
    std::vector<Part> parts;
  };

  void give_zeros(const Group& group, const std::vector<Part>& reduced) const;

  std::vector<Axis> axes_;
  std::unordered_set<const c10::TensorImpl*> stepped_;
};

}  // namespace shoal::fsdp
