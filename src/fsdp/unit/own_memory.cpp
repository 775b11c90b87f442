#include "fsdp/unit/own_memory.hpp"

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include "fsdp/runtime/agreement.hpp"
#include "fsdp/runtime/storages.hpp"
#include "fsdp/runtime/tensors.hpp"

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

/// The bytes of its storage from a tensor's first element to its last.
Range extent_of(const at::Tensor& tensor) {
  std::int64_t span = 1;
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) span += (tensor.size(dim) - 1) * tensor.stride(dim);
  return {tensor.storage_offset() * tensor.element_size(), span * tensor.element_size()};
}

/// The bytes of `tensor`, in a map of its storage that starts at byte `first`.
at::Tensor bytes_in(const at::Tensor& map, std::int64_t first, const at::Tensor& tensor) {
  std::vector<std::int64_t> sizes = tensor.sizes().vec();
  std::vector<std::int64_t> strides = tensor.strides().vec();
  for (std::int64_t& stride : strides) stride *= tensor.element_size();
  sizes.push_back(tensor.element_size());
  strides.push_back(1);
  return map.as_strided(sizes, strides, extent_of(tensor).first - first);
}

}  // namespace

bool overlap(const at::Tensor& a, const at::Tensor& b) {
  if (a.numel() == 0 || b.numel() == 0 || !is_same_storage(a.storage(), b.storage())) return false;
  const Range one = extent_of(a);
  const Range other = extent_of(b);
  if (one.first >= other.first + other.count || other.first >= one.first + one.count) return false;
  if (a.is_non_overlapping_and_dense() && b.is_non_overlapping_and_dense()) return true;
  // Columns of one matrix alternate in its storage.
  const PlainOps plain;
  const std::int64_t first = std::min(one.first, other.first);
  const std::int64_t end = std::max(one.first + one.count, other.first + other.count);
  const at::Tensor map = at::zeros({end - first}, at::TensorOptions(c10::kBool));
  bytes_in(map, first, a).fill_(true);
  return bytes_in(map, first, b).any().item<bool>();
}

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
    maximum_over({&*unit.mesh.shard, 1}, unit.device, unit.label("check the memory of"), found);
    pair = found.item<std::int64_t>();
  }
  TORCH_CHECK(pair == kNoPair, "Parameters '", name_of(unit.store.shards()[pair / std::ssize(all)]), "' and '",
              name_of(*all[pair % std::ssize(all)]), "' share their memory, so ", consequence, ". Give one a clone.");
}

}  // namespace shoal::fsdp
