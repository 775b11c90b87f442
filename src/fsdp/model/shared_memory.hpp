#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "fsdp/schedule/scheduled_unit.hpp"

// Parameters that are different tensors, but have memory in common when they are sharded.
//
// In one process an update of either changes both. Those that are the same view get one shard's memory too, once they
// are in one model. Shards cannot overlap in any other way, so other such parameters may be used, but not trained.
// Separate models part, as a policy and its frozen reference must when they were loaded from one state dict.
namespace shoal::fsdp {

struct Overlap {
  struct Side {
    std::weak_ptr<ScheduledUnit> unit;
    std::size_t parameter = 0;
    /// Its shard's. Giving either other memory ends the overlap, as it would in one process.
    std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage;
  };

  Side earlier;
  Side later;
  bool is_same_view = false;
  bool is_in_one_model = false;
  bool is_tied = false;
};

/// For a parameter that has just been sharded from `original`: adds its overlaps with all that were sharded before.
void find_overlaps(const Overlap::Side& sharded, const at::Tensor& original, std::vector<Overlap>& found);
/// Ties those that `model` has both sides of, where it can.
void tie_overlaps(std::span<Overlap* const> overlaps, std::span<const std::shared_ptr<ScheduledUnit>> model);
/// Throws if two parameters would train apart.
void check_overlaps(std::span<Overlap* const> overlaps);
/// A collective. A rank that had its parameters on the meta device, or has called to_empty(), has no such ties.
void check_tied_alike(std::span<Overlap* const> overlaps, const UnitState& root);

}  // namespace shoal::fsdp
