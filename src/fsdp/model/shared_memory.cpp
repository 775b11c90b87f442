#include "fsdp/model/shared_memory.hpp"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <string>

#include "fsdp/runtime/agreement.hpp"
#include "fsdp/runtime/storages.hpp"
#include "fsdp/runtime/tensors.hpp"
#include "fsdp/unit/own_memory.hpp"

namespace shoal::fsdp {
namespace {

/// How a parameter lay in its storage.
struct View {
  c10::ScalarType dtype;
  std::int64_t offset = 0;
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> strides;

  bool operator==(const View&) const = default;
};

bool are_cut_alike(const UnitState& one, std::size_t first, const UnitState& other, std::size_t second) {
  const auto outer_placements = [](const Parameter& parameter) {
    return parameter.outer ? parameter.outer->spec.placements() : std::vector<Placement>();
  };
  const Parameter& a = one.parameters[first].description();
  const Parameter& b = other.parameters[second].description();
  return same_groups(one.mesh, other.mesh) && a.dim == b.dim && outer_placements(a) == outer_placements(b) &&
         one.options.use_orig_params && other.options.use_orig_params && one.store.home() == other.store.home();
}

/// The shards of both sides of some overlaps, as the models hold them now.
class Sides {
 public:
  explicit Sides(std::span<Overlap* const> overlaps) {
    for (const Overlap* overlap : overlaps) {
      for (const auto& unit : {overlap->earlier.unit.lock(), overlap->later.unit.lock()}) {
        if (unit && unit->phase != Phase::Summoned) current_.try_emplace(unit, *unit);
      }
    }
  }

  /// False once a side is gone, or has other memory.
  bool lasts(const Overlap& overlap) const {
    const auto is_as_it_was = [&](const Overlap::Side& side) {
      return current_.contains(side.unit.lock()) && (!side.storage || *side.storage == storage(side));
    };
    return is_as_it_was(overlap.earlier) && is_as_it_was(overlap.later);
  }

  static const Shard& shard(const Overlap::Side& side) { return side.unit.lock()->shard_of(side.parameter); }
  static const WholeParameter& whole(const Overlap::Side& side) { return side.unit.lock()->parameters[side.parameter]; }
  static c10::weak_intrusive_ptr<c10::StorageImpl> storage(const Overlap::Side& side) {
    return shard(side).local.storage().getWeakStorageImpl();
  }
  static bool trains(const Overlap::Side& side) {
    return whole(side).changed_requires_grad().value_or(shard(side).parameter.requires_grad());
  }
  static std::string names(const Overlap& overlap) {
    return whole(overlap.earlier).name() + " and " + whole(overlap.later).name();
  }

 private:
  PlainOps plain_;
  std::map<std::shared_ptr<ScheduledUnit>, CurrentShards> current_;
};

}  // namespace

void find_overlaps(const Overlap::Side& sharded, const at::Tensor& original, std::vector<Overlap>& found) {
  // The parameters that were sharded from each storage, while something else keeps it alive.
  static std::map<c10::weak_intrusive_ptr<c10::StorageImpl>, std::vector<std::pair<View, Overlap::Side>>> known;
  static std::size_t after_last_sweep = 0;
  static std::mutex mutex;
  if (original.is_meta()) return;
  const std::lock_guard lock(mutex);
  if (known.size() > 2 * after_last_sweep) {
    std::erase_if(known, [](const auto& entry) { return entry.first.expired(); });
    after_last_sweep = known.size();
  }
  const View view{original.scalar_type(), original.storage_offset(), original.sizes().vec(), original.strides().vec()};
  auto& in_storage = known[original.storage().getWeakStorageImpl()];
  for (const auto& [other, earlier] : in_storage) {
    const auto unit = earlier.unit.lock();
    const at::Tensor alias = at::empty({0}, original.options().dtype(other.dtype));
    if (!unit || !overlap(original, alias.set_(original.storage(), other.offset, other.sizes, other.strides))) continue;
    const bool is_same =
        view == other && are_cut_alike(*unit, earlier.parameter, *sharded.unit.lock(), sharded.parameter);
    found.push_back({earlier, sharded, is_same});
  }
  in_storage.emplace_back(view, sharded);
}

void tie_overlaps(std::span<Overlap* const> overlaps, std::span<const std::shared_ptr<ScheduledUnit>> model) {
  const Sides sides(overlaps);
  for (Overlap* overlap : overlaps) {
    if (overlap->is_in_one_model || !sides.lasts(*overlap)) continue;
    overlap->is_in_one_model = std::ranges::count(model, overlap->earlier.unit.lock()) > 0;
    overlap->is_tied = overlap->is_in_one_model && overlap->is_same_view;
    if (overlap->is_tied) {
      const Shard& second = Sides::shard(overlap->later);
      repoint(second.parameter, Sides::shard(overlap->earlier).parameter);
      repoint(second.local, Sides::shard(overlap->earlier).local);
    }
    for (Overlap::Side* side : {&overlap->earlier, &overlap->later}) side->storage = Sides::storage(*side);
  }
}

void check_overlaps(std::span<Overlap* const> overlaps) {
  const Sides sides(overlaps);
  for (const Overlap* overlap : overlaps) {
    if (overlap->is_tied || !sides.lasts(*overlap)) continue;
    const bool first = Sides::trains(overlap->earlier);
    const bool second = Sides::trains(overlap->later);
    TORCH_CHECK(!(overlap->is_in_one_model ? first || second : first && second), "The parameters ",
                Sides::names(*overlap), " had memory in common when they were sharded, and would now train apart. To ",
                "tie them, use one parameter in both places, and transpose or slice it in forward. Otherwise give one ",
                "a clone before sharding.");
  }
}

void check_tied_alike(std::span<Overlap* const> overlaps, const UnitState& root) {
  const Sides sides(overlaps);
  std::string pairs;
  for (const Overlap* overlap : overlaps) {
    if (!overlap->is_tied || !sides.lasts({{overlap->earlier.unit}, {overlap->later.unit}})) continue;
    if (Sides::storage(overlap->earlier) != Sides::storage(overlap->later)) continue;
    pairs += (pairs.empty() ? "" : ", ") + Sides::names(*overlap);
  }
  const std::uint64_t digest = digest_of(pairs.data(), pairs.size());
  TORCH_CHECK(!first_difference({digest}, root.mesh.axes(), root.device, "compare the parameters that share memory"),
              "Parameters share their memory on only some ranks. On this one: ", pairs.empty() ? "none" : pairs,
              ". Tie them on all ranks, with one parameter in both places.");
}

}  // namespace shoal::fsdp
