#include "fsdp/unit/own_memory.hpp"

#include <ATen/ops/scalar_tensor.h>
#include <c10/util/accumulate.h>

#include <cstdint>
#include <vector>

#include "fsdp/runtime/collectives.hpp"
#include "fsdp/runtime/storages.hpp"

namespace shoal::fsdp {
namespace {

constexpr std::int64_t kNoPair = -1;

bool share_memory(const Shard& a, const Shard& b) {
  return &a != &b && a.local.numel() > 0 && b.local.numel() > 0 &&
         is_same_storage(a.local.storage(), b.local.storage()) && a.local.storage_offset() == b.local.storage_offset();
}

/// Numbers the pairs row by row.
std::int64_t find_pair(std::span<const Shard> own, std::span<const Shard* const> all) {
  std::int64_t pair = 0;
  for (const Shard& mine : own) {
    for (const Shard* other : all) {
      if (share_memory(mine, *other)) return pair;
      ++pair;
    }
  }
  return kNoPair;
}

bool leaves_a_rank_empty(const Layout& layout) {
  for (std::size_t piece = 0; piece < layout.pieces.size(); ++piece) {
    if (c10::multiply_integers(layout.shard_shape(piece, layout.ranks - 1)) == 0) return true;
  }
  return false;
}

}  // namespace

void check_has_own_memory(const UnitState& unit, std::span<const UnitState* const> units,
                          std::string_view consequence) {
  std::vector<const Shard*> all;
  bool apart = true;
  for (const UnitState* other : units) {
    for (const Shard& shard : other->store.shards()) all.push_back(&shard);
    apart = apart && other->store.holds_its_shards();
  }
  std::int64_t pair = apart ? kNoPair : find_pair(unit.store.shards(), all);
  if (unit.mesh.shard_size() > 1 && leaves_a_rank_empty(unit.store.layout())) {
    const at::Tensor found = at::scalar_tensor(pair, at::TensorOptions(c10::kCPU).dtype(c10::kLong));
    maximum_over({.shard = unit.mesh.shard}, unit.device, unit.label("check the memory of"), found);
    pair = found.item<std::int64_t>();
  }
  TORCH_CHECK(pair == kNoPair, "Parameters '", name_of(unit.store.shards()[pair / std::ssize(all)]), "' and '",
              name_of(*all[pair % std::ssize(all)]), "' share their memory, so ", consequence, ". Give one a clone.");
}

}  // namespace shoal::fsdp
