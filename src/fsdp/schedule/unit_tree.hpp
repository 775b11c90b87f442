#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "fsdp/schedule/scheduled_unit.hpp"
#include "fsdp/schedule/touch_watch.hpp"

namespace shoal::fsdp {

/// The units of one schedule, by number, with the root unit first.
class UnitTree {
 public:
  explicit UnitTree(std::vector<std::shared_ptr<ScheduledUnit>> units);

  std::size_t size() const { return units_.size(); }
  ScheduledUnit& operator[](std::size_t unit) const { return *units_[unit]; }
  auto begin() const { return units_.begin(); }
  auto end() const { return units_.end(); }

  bool has(const ScheduledUnit& unit) const { return unit.index < size() && units_[unit.index].get() == &unit; }
  std::optional<std::size_t> parent(std::size_t unit) const { return parents_[unit]; }
  bool is_within(std::size_t unit, std::size_t ancestor) const;
  /// Whether any unit's weights may still be on their way when a pass needs them.
  bool any_transferred() const { return any_transferred_; }
  /// Decides whether the hosts have room for their copies, alike on all ranks. Comes before weights are made.
  void weigh_copies();

  /// For a forward that writes the weights of `unit`. It may be a collective; see own_memory.hpp.
  void check_has_own_memory(const ScheduledUnit& unit) const;

  /// The unit that has this whole parameter. The answer never changes, so any thread may ask.
  std::optional<std::size_t> owner_of(const c10::TensorImpl* tensor) const;
  const StorageOwners& storage_owners() const { return storage_owners_; }
  /// For when the unit has new weights, or its whole parameters have new storages.
  void note_weights(std::size_t unit);

 private:
  std::vector<std::shared_ptr<ScheduledUnit>> units_;
  std::vector<std::optional<std::size_t>> parents_;
  std::unordered_map<const c10::TensorImpl*, std::size_t> tensor_owners_;
  StorageOwners storage_owners_;
  bool any_transferred_ = false;
};

}  // namespace shoal::fsdp
