#include "fsdp/schedule/unit_tree.hpp"

#include <algorithm>
#include <utility>

#include "fsdp/runtime/storages.hpp"

namespace shoal::fsdp {

UnitTree::UnitTree(std::vector<std::shared_ptr<ScheduledUnit>> units) : units_(std::move(units)), parents_(size()) {
  for (std::size_t unit = 0; unit < size(); ++unit) {
    const auto found = std::ranges::find(units_, units_[unit]->parent.lock());
    if (found != units_.end()) parents_[unit] = found - units_.begin();
    for (const WholeParameter& whole : units_[unit]->parameters) {
      tensor_owners_[whole.tensor().unsafeGetTensorImpl()] = unit;
    }
  }
}

bool UnitTree::is_within(std::size_t unit, std::size_t ancestor) const {
  for (std::optional<std::size_t> next = unit; next; next = parents_[*next]) {
    if (*next == ancestor) return true;
  }
  return false;
}

void UnitTree::check_has_own_memory(const ScheduledUnit& unit) const {
  for (const auto& other : units_) {
    // Shards that lie in their own blocks are apart.
    if (!unit.store.copied_shards() && !other->store.copied_shards()) continue;
    for (const Shard& mine : unit.store.shards()) {
      const auto shares_it = [&](const Shard& shard) {
        return &shard != &mine && mine.local.numel() > 0 &&
               is_same_storage(shard.local.storage(), mine.local.storage()) &&
               shard.local.storage_offset() == mine.local.storage_offset();
      };
      const auto found = std::ranges::find_if(other->store.shards(), shares_it);
      TORCH_CHECK(found == other->store.shards().end(), "Parameters '", name_of(mine), "' and '", name_of(*found),
                  "' share their memory, so forward cannot write the weights of ", unit.title(), ". Give one a clone.");
    }
  }
}

std::optional<std::size_t> UnitTree::owner_of(const c10::TensorImpl* tensor) const {
  const auto owner = tensor_owners_.find(tensor);
  return owner == tensor_owners_.end() ? std::nullopt : std::optional(owner->second);
}

void UnitTree::note_weights(std::size_t unit) {
  any_gathered_ = std::ranges::any_of(units_, &UnitState::needs_gathering);
  std::erase_if(storage_owners_, [&](const auto& owner) { return owner.second == unit; });
  for (const WholeParameter& whole : units_[unit]->parameters) {
    storage_owners_[whole.values().storage().unsafeGetStorageImpl()] = unit;
    // A wrapper has a storage of its own.
    if (whole.tensor().has_storage()) storage_owners_[whole.tensor().storage().unsafeGetStorageImpl()] = unit;
  }
}

}  // namespace shoal::fsdp
