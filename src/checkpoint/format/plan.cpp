#include "checkpoint/format/plan.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "checkpoint/format/fail.hpp"
#include "checkpoint/format/json.hpp"
#include "checkpoint/format/safetensors.hpp"

namespace shoal::checkpoint {
namespace {

struct Holder {
  int rank = 0;
  std::size_t offer = 0;
};

/// A tensor as the lowest rank that has it describes it, and who holds each of its ranges.
struct Offered {
  const Offer* first = nullptr;
  int first_rank = 0;
  std::map<Holding, std::vector<Holder>> holders;
};

std::vector<std::string> stored_names(int rank, const Offer& offer, char duty) {
  std::vector<std::string> names = offer.names;
  if (duty == kWriteOwn) {
    for (std::string& name : names) name = own_name(rank, name);
  }
  return names;
}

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

/// Kernels that are not deterministic let replicas drift a little, which must not cost a run its checkpoint.
bool are_close(const std::vector<double>& ours, const std::vector<double>& theirs) {
  constexpr double kTolerance = 1e-2;
  double largest = 0;
  double difference = 0;
  for (std::size_t i = 0; i < std::min(ours.size(), theirs.size()); ++i) {
    largest = std::max(largest, std::abs(ours[i]));
    difference = std::max(difference, std::abs(ours[i] - theirs[i]));
  }
  return difference <= kTolerance * largest;
}

/// Groups the offers by tensor, in the order of first appearance, and marks those that are a rank's own.
std::vector<Offered> collect_offers(const std::vector<std::vector<Offer>>& offers_by_rank,
                                    std::vector<std::string>& duties) {
  std::vector<Offered> tensors;
  std::map<std::string_view, std::size_t> index;
  for (int rank = 0; rank < std::ssize(offers_by_rank); ++rank) {
    std::set<std::string_view> seen;
    for (std::size_t i = 0; i < offers_by_rank[rank].size(); ++i) {
      const Offer& offer = offers_by_rank[rank][i];
      const auto place = index.contains(offer.names[0]) ? index[offer.names[0]] : tensors.size();
      if (place == tensors.size()) tensors.push_back({&offer, rank});
      Offered& tensor = tensors[place];
      for (const std::string& name : offer.names) {
        if (!seen.insert(name).second) fail(Kind::Unfit, "rank ", rank, " has two tensors named ", name);
        if (index.try_emplace(name, place).first->second != place || offer.names != tensor.first->names) {
          fail(Kind::Unfit, name, " is tied to other weights on rank ", rank, " than on a lower rank");
        }
      }
      const Offer& first = *tensor.first;
      if (offer.checksum && first.checksum && (offer.checksum != first.checksum || offer.type != first.type)) {
        duties[rank][i] = kWriteOwn;
      } else if (offer.type != first.type) {
        fail(Kind::Unfit, offer.names[0], " is ", first.type.dtype, to_string(first.type.shape), " on rank ",
             tensor.first_rank, " but ", offer.type.dtype, to_string(offer.type.shape), " on rank ", rank);
      } else if (offer.range.count > 0) {
        std::vector<Holder>& holders = tensor.holders[{offer.range, offer.grid}];
        holders.push_back({rank, i});
        if (!are_close(offer.sample, offers_by_rank[holders[0].rank][holders[0].offer].sample)) {
          fail(Kind::Unfit, "ranks ", holders[0].rank, " and ", rank, " hold the same part of ", offer.names[0],
               " with different values, and a checkpoint would keep only one. If they are different parameters, such "
               "as experts, make them parts of one DTensor before sharding. If they are copies, start them from one "
               "seed");
        }
      }
    }
  }
  return tensors;
}

void choose_writers(const std::vector<Offered>& tensors, std::vector<std::string>& duties) {
  std::vector<std::int64_t> burden(duties.size());
  for (const Offered& tensor : tensors) {
    std::vector<Holding> holdings;
    for (const auto& [holding, holders] : tensor.holders) {
      const Holder writer = *std::min_element(holders.begin(), holders.end(),
                                              [&](Holder a, Holder b) { return burden[a.rank] < burden[b.rank]; });
      burden[writer.rank] += holding.range.count * tensor.first->type.element_bytes();
      duties[writer.rank][writer.offer] = kWrite;
      holdings.push_back(holding);
    }
    if (!tiles(holdings, tensor.first->type.shape)) {
      fail(Kind::Unfit, "the ranks' shards of ", tensor.first->names[0],
           " do not make up the tensor exactly once; save over a group of all the ranks that hold the model");
    }
  }
}

}  // namespace

std::string print_offers(const std::vector<Offer>& offers) {
  Json::array_t list;
  for (const auto& [names, type, range, checksum, grid, sample] : offers) {
    list.push_back(
        {names, type.dtype, type.shape, range.first, range.count, checksum ? Json(*checksum) : Json(), grid, sample});
  }
  return Json(list).dump();
}

std::vector<Offer> parse_offers(std::string_view text) {
  std::vector<Offer> offers;
  for (const Json& item : parse_json(text)) {
    Offer& offer = offers.emplace_back();
    item.at(0).get_to(offer.names);
    item.at(1).get_to(offer.type.dtype);
    item.at(2).get_to(offer.type.shape);
    item.at(3).get_to(offer.range.first);
    item.at(4).get_to(offer.range.count);
    if (!item.at(5).is_null()) offer.checksum = item.at(5).get<std::uint64_t>();
    item.at(6).get_to(offer.grid);
    item.at(7).get_to(offer.sample);
  }
  return offers;
}

FileLayout lay_out_file(int rank, const std::vector<Offer>& offers, std::string_view duties) {
  FileLayout layout;
  std::vector<HeaderEntry> entries;
  for (std::size_t i = 0; i < offers.size(); ++i) {
    if (duties[i] == kSkip) continue;
    entries.push_back({stored_names(rank, offers[i], duties[i])[0], {offers[i].type.dtype, piece_shape(offers[i])}});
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

SavePlan plan_save(const std::vector<std::vector<Offer>>& offers_by_rank) {
  SavePlan plan;
  for (const auto& offers : offers_by_rank) plan.duties.emplace_back(offers.size(), kSkip);
  const std::vector<Offered> tensors = collect_offers(offers_by_rank, plan.duties);
  choose_writers(tensors, plan.duties);

  std::map<std::string, std::size_t> index;
  const auto stored = [&](const std::vector<std::string>& names, const TensorType& type) -> StoredTensor& {
    const auto [place, added] = index.try_emplace(names[0], plan.manifest.tensors.size());
    return added ? plan.manifest.tensors.emplace_back(StoredTensor{names, type}) : plan.manifest.tensors[place->second];
  };
  for (const Offered& tensor : tensors) stored(tensor.first->names, tensor.first->type);
  for (int rank = 0; rank < std::ssize(offers_by_rank); ++rank) {
    const FileLayout layout = lay_out_file(rank, offers_by_rank[rank], plan.duties[rank]);
    plan.manifest.files.push_back({.bytes = layout.bytes});
    for (const auto& [i, offset] : layout.slots) {
      const Offer& offer = offers_by_rank[rank][i];
      StoredTensor& tensor = stored(stored_names(rank, offer, plan.duties[rank][i]), offer.type);
      if (offer.range.count > 0) tensor.pieces.push_back({rank, offset, offer.range, offer.grid});
    }
  }
  return plan;
}

}  // namespace shoal::checkpoint
