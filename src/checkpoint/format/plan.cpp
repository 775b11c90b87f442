#include "checkpoint/format/plan.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <unordered_map>
#include <utility>

#include "checkpoint/format/fail.hpp"
#include "checkpoint/format/safetensors.hpp"

namespace shoal::checkpoint {
namespace {

using OffersByRank = std::vector<std::vector<Offer>>;

struct Holder {
  int rank = 0;
  std::size_t offer = 0;
};

/// A tensor as the lowest rank that has it describes it, and who holds each of its ranges.
struct Offered {
  const Offer* first = nullptr;
  int first_rank = 0;
  int last_rank = -1;
  /// In the order of their ranks.
  std::map<Holding, std::vector<Holder>> holders;
};

/// Whole rows keep their shape, so that other tools show a shard as one.
Shape piece_shape(const Offer& offer) {
  if (!offer.grid.empty()) return shape_of(offer.grid);
  const auto elements = offer.type.elements();
  if (offer.range.count == elements) return offer.type.shape;
  const auto row = elements / offer.type.shape[0];
  if (offer.range.first % row != 0 || offer.range.count % row != 0) return {offer.range.count};
  Shape shape = offer.type.shape;
  shape[0] = offer.range.count / row;
  return shape;
}

class Planner {
 public:
  explicit Planner(const OffersByRank& offers) : offers_(offers), burden_(offers.size()) {
    for (const auto& own : offers) {
      plan_.duties.emplace_back(own.size(), kSkip);
      targets_.emplace_back(own.size());
    }
  }

  SavePlan plan() && {
    collect_offers();
    for (const Offered& tensor : tensors_) plan_.manifest.tensors.push_back({tensor.first->names, tensor.first->type});
    for (std::size_t place = 0; place < tensors_.size(); ++place) {
      check_cover(tensors_[place]);
      copies_differ(tensors_[place]) ? keep_each_copy(place) : choose_writers(place);
    }
    for (const Holder holder : owners_) assign(holder, add_own_tensor({holder}), kWriteOwn);
    for (int rank = 0; rank < std::ssize(offers_); ++rank) add_file(rank);
    return std::move(plan_);
  }

 private:
  const Offer& offer_of(Holder holder) const { return offers_[holder.rank][holder.offer]; }

  /// Groups the offers by tensor, in the order of first appearance, and sets aside those that are a rank's own.
  void collect_offers() {
    std::unordered_map<std::string_view, std::size_t> index;
    for (int rank = 0; rank < std::ssize(offers_); ++rank) {
      for (std::size_t i = 0; i < offers_[rank].size(); ++i) {
        const Offer& offer = offers_[rank][i];
        const auto place = index.try_emplace(offer.names[0], tensors_.size()).first->second;
        if (place == tensors_.size()) tensors_.push_back({&offer, rank});
        Offered& tensor = tensors_[place];
        const Offer& first = *tensor.first;
        if (std::exchange(tensor.last_rank, rank) == rank) {
          fail(Kind::Unfit, "rank ", rank, " has two tensors named ", offer.names[0]);
        }
        for (const std::string& name : offer.names) {
          if (index.try_emplace(name, place).first->second != place || offer.names != first.names) {
            fail(Kind::Unfit, name, " is tied to other weights on rank ", rank, " than on a lower rank");
          }
        }
        const bool are_whole =
            offer.checksum && first.checksum && offer.copies == Copies::None && first.copies == Copies::None;
        if (are_whole && (offer.checksum != first.checksum || offer.type != first.type)) {
          owners_.push_back({rank, i});
        } else if (offer.type != first.type) {
          fail(Kind::Unfit, offer.names[0], " is ", first.type.dtype, to_string(first.type.shape), " on rank ",
               tensor.first_rank, " but ", offer.type.dtype, to_string(offer.type.shape), " on rank ", rank);
        } else if (offer.range.count > 0) {
          tensor.holders[{offer.range, offer.grid}].push_back({rank, i});
        }
      }
    }
  }

  static void check_cover(const Offered& tensor) {
    std::vector<Holding> holdings;
    holdings.reserve(tensor.holders.size());
    for (const auto& [holding, holders] : tensor.holders) holdings.push_back(holding);
    if (!tiles(holdings, tensor.first->type.shape)) {
      fail(Kind::Unfit, "the ranks' shards of ", tensor.first->names[0],
           " do not make up the tensor exactly once; save over a group of all the ranks that hold the model");
    }
  }

  /// Kernels that are not deterministic let copies drift a little, which must not cost a run its checkpoint. So all
  /// are kept, and refused only if they plainly are different parameters, or cannot be put together as whole tensors.
  bool copies_differ(const Offered& tensor) const {
    constexpr double kLargestDrift = 1e-2;
    const auto copies = tensor.holders.empty() ? 0 : tensor.holders.begin()->second.size();
    const auto has_all = [&](const auto& entry) { return entry.second.size() == copies; };
    bool differ = false;
    for (const auto& [holding, holders] : tensor.holders) {
      const Offer& first = offer_of(holders[0]);
      for (const Holder holder : holders) {
        const Offer& other = offer_of(holder);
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
    for (const auto& [holding, holders] : tensors_[place].holders) {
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
      if (copy > 0) plan_.manifest.tensors[target].copy = std::max(offer_of(members[0]).copies, Copies::InItsMesh);
      for (const Holder member : members) assign(member, target, copy == 0 ? kWrite : kWriteOwn);
    }
  }

  std::size_t add_own_tensor(const std::vector<Holder>& members) {
    StoredTensor& stored = plan_.manifest.tensors.emplace_back(StoredTensor{.type = offer_of(members[0]).type});
    for (const Holder member : members) {
      for (const std::string& name : offer_of(member).names) stored.names.push_back(own_name(member.rank, name));
    }
    return plan_.manifest.tensors.size() - 1;
  }

  /// A tensor without elements has no holders to add any.
  static Digests zeros_like(Digests digests) {
    for (auto& [dtype, value] : digests) value = {};
    return digests;
  }

  void assign(Holder holder, std::size_t target, char duty) {
    const Offer& offer = offer_of(holder);
    for (const auto& [dtype, value] : offer.digests) plan_.manifest.tensors[target].digests[dtype] += value;
    if (!offer.digests.empty()) return;
    burden_[holder.rank] += offer.range.count * offer.type.element_bytes();
    plan_.duties[holder.rank][holder.offer] = duty;
    targets_[holder.rank][holder.offer] = target;
  }

  void add_file(int rank) {
    const FileLayout layout = lay_out_file(rank, offers_[rank], plan_.duties[rank]);
    plan_.manifest.files.push_back({.bytes = layout.bytes});
    for (const auto& [i, offset] : layout.slots) {
      const Offer& offer = offers_[rank][i];
      if (offer.range.count == 0) continue;
      plan_.manifest.tensors[targets_[rank][i]].pieces.push_back({rank, offset, offer.range, offer.grid});
    }
  }

  const OffersByRank& offers_;
  std::vector<Offered> tensors_;
  /// Of whole tensors that differ from the lowest rank's.
  std::vector<Holder> owners_;
  std::vector<std::int64_t> burden_;
  /// For each offer that is written, its tensor in the manifest.
  std::vector<std::vector<std::size_t>> targets_;
  SavePlan plan_;
};

}  // namespace

FileLayout lay_out_file(int rank, const std::vector<Offer>& offers, std::string_view duties) {
  FileLayout layout;
  std::vector<HeaderEntry> entries;
  for (std::size_t i = 0; i < offers.size(); ++i) {
    if (duties[i] == kSkip) continue;
    const std::string& name = offers[i].names[0];
    entries.push_back(
        {duties[i] == kWriteOwn ? own_name(rank, name) : name, {offers[i].type.dtype, piece_shape(offers[i])}});
    layout.slots.push_back({.offer = i});
  }
  layout.header = make_header(entries);
  layout.bytes = std::ssize(layout.header);
  for (std::size_t i = 0; i < entries.size(); ++i) {
    layout.slots[i].offset = entries[i].offset;
    layout.bytes += entries[i].type.bytes();
  }
  std::stable_sort(layout.slots.begin(), layout.slots.end(), [](auto a, auto b) { return a.offset < b.offset; });
  return layout;
}

SavePlan plan_save(const OffersByRank& offers_by_rank) { return Planner(offers_by_rank).plan(); }

}  // namespace shoal::checkpoint
