#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "fsdp/gradients/gradients.hpp"

namespace shoal::fsdp {

/// The pieces that one call reduces: the trainable ones of a segment, or of like segments in several units.
struct ReductionBatch {
  struct Part {
    Gradients* gradients = nullptr;
    std::size_t piece = 0;
    /// Where the piece's block starts among the batch's.
    std::int64_t offset = 0;
    /// This rank's gradient for each parameter of the piece, if it has one.
    std::vector<at::Tensor> whole;
    /// Undefined if the batch is deferred.
    Gradients::Target target;
  };

  /// The first unit, whose groups and settings are those of all.
  const UnitState& unit() const { return parts.front().gradients->unit(); }
  std::string label(std::string_view action) const;

  std::vector<Part> parts;
  /// Of one rank's blocks.
  std::int64_t numel = 0;
  c10::ScalarType dtype = c10::kFloat;
  /// The dtype of the sums, which may be wider.
  c10::ScalarType sum_dtype = c10::kFloat;
  /// What the sums still have to be multiplied by.
  double scale = 1;
  /// The sum over replicas is put off.
  bool deferred = false;
  /// No rank sums. Each owner gets all ranks' parts, and adds them to the targets in the order of the ranks.
  bool is_in_order = false;
};

/// With no parts yet. Unless `is_wide`, they may travel in the dtype of their weights.
ReductionBatch empty_batch(const UnitState& unit, std::size_t segment, bool is_wide);

bool has_custom_reduction(const UnitState& unit);
/// Whether the unit syncs its gradients, and no code of the user's expects to see them in one call. It is the same on
/// all ranks.
bool is_reduced_plainly(const UnitState& unit);
/// Whether the unit's pieces are reduced in several calls, or in one with another unit's. That pays between hosts.
bool may_regroup(const UnitState& unit);

/// Adds the pieces that are `wanted` and owed to `batches`, in the last one where they may join it. `whole` is by
/// parameter, and with `deferred` includes what earlier backwards left.
void add_to_batches(std::vector<ReductionBatch>& batches, Gradients& gradients, const std::vector<at::Tensor>& whole,
                    const std::vector<bool>& wanted, bool deferred, Counters& counters);

}  // namespace shoal::fsdp
