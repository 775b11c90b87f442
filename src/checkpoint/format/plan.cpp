#include "checkpoint/format/plan.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <unordered_map>
#include <utility>

#include "checkpoint/format/fail.hpp"

namespace shoal::checkpoint {
namespace {

using ItemsByRank = std::vector<std::vector<WriteItem>>;

struct Holder {
  int rank = 0;
  std::size_t item = 0;
};

/// A tensor as the lowest rank that has it describes it, and who holds each of its ranges.
struct PlannedTensor {
  const WriteItem* first = nullptr;
  int first_rank = 0;
  int last_rank = -1;
  /// In the order of their ranks.
  std::map<Subset, std::vector<Holder>> holders;
};

/// Whole rows keep their shape, so that other tools show a shard as one.
Shape slice_shape(const WriteItem& item) {
  if (!item.subset.region.empty()) return shape_of(item.subset.region);
  const auto elements = item.type.elements();
  if (item.subset.range.count == elements) return item.type.shape;
  const auto row = elements / item.type.shape[0];
  if (item.subset.range.first % row != 0 || item.subset.range.count % row != 0) return {item.subset.range.count};
  Shape shape = item.type.shape;
  shape[0] = item.subset.range.count / row;
  return shape;
}

class Planner {
 public:
  explicit Planner(const ItemsByRank& items) : items_(items), burden_(items.size()) {
    for (const auto& own : items) {
      plan_.duties.emplace_back(own.size(), kSkip);
      targets_.emplace_back(own.size());
    }
  }

  SavePlan plan() && {
    collect_items();
    for (const PlannedTensor& tensor : tensors_)
      plan_.manifest.tensors.push_back({tensor.first->names, tensor.first->type});
    for (std::size_t place = 0; place < tensors_.size(); ++place) {
      check_cover(tensors_[place]);
      copies_differ(tensors_[place]) ? keep_each_copy(place) : choose_writers(place);
    }
    for (const Holder holder : owners_) assign(holder, add_own_tensor({holder}), kWriteOwn);
    for (int rank = 0; rank < std::ssize(items_); ++rank) add_file(rank);
    return std::move(plan_);
  }

 private:
  const WriteItem& item_of(Holder holder) const { return items_[holder.rank][holder.item]; }

  /// Groups the items by tensor, in the order of first appearance, and sets aside those that are a rank's own.
  void collect_items() {
    std::unordered_map<std::string_view, std::size_t> index;
    for (int rank = 0; rank < std::ssize(items_); ++rank) {
      for (std::size_t i = 0; i < items_[rank].size(); ++i) {
        const WriteItem& item = items_[rank][i];
        const auto place = index.try_emplace(item.names[0], tensors_.size()).first->second;
        if (place == tensors_.size()) tensors_.push_back({&item, rank});
        PlannedTensor& tensor = tensors_[place];
        const WriteItem& first = *tensor.first;
        if (std::exchange(tensor.last_rank, rank) == rank) {
          fail(Kind::Unfit, "rank ", rank, " has two tensors named ", item.names[0]);
        }
        for (const std::string& name : item.names) {
          if (index.try_emplace(name, place).first->second != place || item.names != first.names) {
            fail(Kind::Unfit, name, " is tied to other weights on rank ", rank, " than on a lower rank");
          }
        }
        const bool are_whole =
            item.checksum && first.checksum && item.copies == Copies::None && first.copies == Copies::None;
        if (are_whole && (item.checksum != first.checksum || item.type != first.type)) {
          owners_.push_back({rank, i});
        } else if (item.type != first.type) {
          fail(Kind::Unfit, item.names[0], " is ", first.type.dtype, to_string(first.type.shape), " on rank ",
               tensor.first_rank, " but ", item.type.dtype, to_string(item.type.shape), " on rank ", rank);
        } else if (item.subset.range.count > 0) {
          tensor.holders[item.subset].push_back({rank, i});
        }
      }
    }
  }

  static void check_cover(const PlannedTensor& tensor) {
    std::vector<Subset> subsets;
    subsets.reserve(tensor.holders.size());
    for (const auto& [subset, holders] : tensor.holders) subsets.push_back(subset);
    if (!tiles(subsets, tensor.first->type.shape)) {
      fail(Kind::Unfit, "the ranks' shards of ", tensor.first->names[0],
           " do not make up the tensor exactly once; save over a group of all the ranks that hold the model");
    }
  }

  /// Kernels that are not deterministic let copies drift a little, which must not cost a run its checkpoint. So all
  /// are kept, and refused only if they plainly are different parameters, or cannot be put together as whole tensors.
  bool copies_differ(const PlannedTensor& tensor) const {
    constexpr double kLargestDrift = 1e-2;
    const auto copies = tensor.holders.empty() ? 0 : tensor.holders.begin()->second.size();
    const auto has_all = [&](const auto& entry) { return entry.second.size() == copies; };
    bool differ = false;
    for (const auto& [subset, holders] : tensor.holders) {
      const WriteItem& first = item_of(holders[0]);
      for (const Holder holder : holders) {
        const WriteItem& other = item_of(holder);
        if (!first.checksum || !other.checksum || other.checksum == first.checksum) continue;
        if (std::abs(other.norm - first.norm) > kLargestDrift * first.norm ||
            (!differ && !std::ranges::all_of(tensor.holders, has_all))) {
          fail(Kind::Unfit, "ranks ", holders[0].rank, " and ", holder.rank, " hold the same part of ", first.names[0],
               " with different values. If they are different parameters, such as experts, make them parts of one "
               "DTensor before sharding. If they are copies, start them from one seed");
        }
        differ = true;
      }
    }
    return differ;
  }

  void choose_writers(std::size_t place) {
    plan_.manifest.tensors[place].digests = zeros_like(tensors_[place].first->digests);
    for (const auto& [subset, holders] : tensors_[place].holders) {
      assign(*std::ranges::min_element(holders, {}, [&](Holder each) { return burden_[each.rank]; }), place, kWrite);
    }
  }

  /// The lowest holders of all ranges make up the common tensor, the second lowest the next copy, and so on.
  void keep_each_copy(std::size_t place) {
    const auto& holders = tensors_[place].holders;
    for (std::size_t copy = 0; copy < holders.begin()->second.size(); ++copy) {
      std::vector<Holder> members;
      members.reserve(holders.size());
      for (const auto& entry : holders) members.push_back(entry.second[copy]);
      const std::size_t target = copy == 0 ? place : add_own_tensor(members);
      if (copy > 0) plan_.manifest.tensors[target].copy = std::max(item_of(members[0]).copies, Copies::InItsMesh);
      for (const Holder member : members) assign(member, target, copy == 0 ? kWrite : kWriteOwn);
    }
  }

  std::size_t add_own_tensor(const std::vector<Holder>& members) {
    StoredTensor& stored = plan_.manifest.tensors.emplace_back(StoredTensor{.type = item_of(members[0]).type});
    for (const Holder member : members) {
      for (const std::string& name : item_of(member).names) stored.names.push_back(own_name(member.rank, name));
    }
    return plan_.manifest.tensors.size() - 1;
  }

  /// A tensor without elements has no holders to add any.
  static Digests zeros_like(Digests digests) {
    for (auto& [dtype, value] : digests) value = {};
    return digests;
  }

  void assign(Holder holder, std::size_t target, char duty) {
    const WriteItem& item = item_of(holder);
    for (const auto& [dtype, value] : item.digests) plan_.manifest.tensors[target].digests[dtype] += value;
    if (!item.digests.empty()) return;
    burden_[holder.rank] += item.subset.range.count * item.type.element_bytes();
    plan_.duties[holder.rank][holder.item] = duty;
    targets_[holder.rank][holder.item] = target;
  }

  void add_file(int rank) {
    const FileLayout layout = lay_out_file(rank, items_[rank], plan_.duties[rank]);
    plan_.manifest.files.push_back({.bytes = layout.bytes});
    for (const auto& [i, offset] : layout.slots) {
      const WriteItem& item = items_[rank][i];
      if (item.subset.range.count == 0) continue;
      plan_.manifest.tensors[targets_[rank][i]].slices.push_back({rank, offset, item.subset});
    }
  }

  const ItemsByRank& items_;
  std::vector<PlannedTensor> tensors_;
  /// Of whole tensors that differ from the lowest rank's.
  std::vector<Holder> owners_;
  std::vector<std::int64_t> burden_;
  /// For each item that is written, its tensor in the manifest.
  std::vector<std::vector<std::size_t>> targets_;
  SavePlan plan_;
};

}  // namespace

FileLayout lay_out_file(int rank, const std::vector<WriteItem>& items, std::string_view duties) {
  std::vector<std::size_t> written;
  std::vector<HeaderEntry> entries;
  for (std::size_t i = 0; i < items.size(); ++i) {
    if (duties[i] == kSkip) continue;
    const std::string& name = items[i].names[0];
    entries.push_back(
        {duties[i] == kWriteOwn ? own_name(rank, name) : name, {items[i].type.dtype, slice_shape(items[i])}});
    written.push_back(i);
  }
  FileLayout layout = lay_out_entries(entries);
  for (FileLayout::Slot& slot : layout.slots) slot.item = written[slot.item];
  return layout;
}

SavePlan plan_save(const ItemsByRank& items_by_rank) { return Planner(items_by_rank).plan(); }

}  // namespace shoal::checkpoint
