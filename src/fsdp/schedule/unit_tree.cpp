#include "fsdp/schedule/unit_tree.hpp"

#include <algorithm>
#include <utility>

#include "fsdp/runtime/tensors.hpp"
#include "fsdp/unit/own_memory.hpp"

namespace shoal::fsdp {

UnitTree::UnitTree(std::vector<std::shared_ptr<ScheduledUnit>> units) : units_(std::move(units)), parents_(size()) {
  for (std::size_t unit = 0; unit < size(); ++unit) {
    const auto found = std::ranges::find(units_, units_[unit]->parent.lock());
    if (found != units_.end()) parents_[unit] = found - units_.begin();
    for (const WholeParameter& whole : units_[unit]->parameters) {
      tensor_owners_[whole.tensor().unsafeGetTensorImpl()] = unit;
    }
  }
  weigh_copies();
}

void UnitTree::weigh_copies() {
  // A transfer writes whole blocks in place, and an interleaved parameter does not consist of those.
  const auto wants_mirror = [](const ScheduledUnit& unit) {
    return unit.is_shared_across_hosts() && !unit.store.layout().any_interleaved();
  };
  std::int64_t bytes = 0;
  for (const auto& unit : units_) {
    const std::vector<Segment>& segments = unit->store.layout().segments;
    for (std::size_t segment = 0; wants_mirror(*unit) && segment < segments.size(); ++segment) {
      bytes += bytes_of(segments[segment].whole_numel, unit->store.compute_dtype(segment));
    }
  }
  for (const auto& unit : units_) {
    unit->lacks_mirror = unit->is_shared_across_hosts() && (!wants_mirror(*unit) || bytes > unit->hosts.room);
  }
}

bool UnitTree::is_within(std::size_t unit, std::size_t ancestor) const {
  for (std::optional<std::size_t> next = unit; next; next = parents_[*next]) {
    if (*next == ancestor) return true;
  }
  return false;
}

void UnitTree::check_has_own_memory(const ScheduledUnit& unit) const {
  std::vector<const UnitState*> all(size());
  std::ranges::transform(units_, all.begin(), [](const auto& each) { return each.get(); });
  fsdp::check_has_own_memory(unit, all, "forward cannot write the weights of " + unit.title());
}

std::optional<std::size_t> UnitTree::owner_of(const c10::TensorImpl* tensor) const {
  const auto owner = tensor_owners_.find(tensor);
  return owner == tensor_owners_.end() ? std::nullopt : std::optional(owner->second);
}

void UnitTree::note_weights(std::size_t unit) {
  any_transferred_ = std::ranges::any_of(
      units_, [](const auto& each) { return each->needs_gathering() || each->is_shared_across_hosts(); });
  std::erase_if(storage_owners_, [&](const auto& owner) { return owner.second == unit; });
  for (const WholeParameter& whole : units_[unit]->parameters) {
    storage_owners_[whole.values().storage().unsafeGetStorageImpl()] = unit;
    // A wrapper has a storage of its own.
    if (whole.tensor().has_storage()) storage_owners_[whole.tensor().storage().unsafeGetStorageImpl()] = unit;
  }
}

}  // namespace shoal::fsdp
