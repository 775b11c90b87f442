#include "survive/memory/restorer.hpp"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <cstring>
#include <iterator>
#include <sstream>
#include <utility>

#include "checkpoint/format/checksum.hpp"
#include "checkpoint/format/fail.hpp"
#include "checkpoint/format/plan.hpp"
#include "checkpoint/tensors.hpp"
#include "survive/memory/remote_reads.hpp"
#include "survive/memory/update.hpp"

namespace shoal::survival {
namespace {

using checkpoint::Offer;

std::string_view as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

/// Its tensors in place have been overwritten by the rank's next step.
bool is_overtaken(const Record& record, const std::map<std::uint64_t, Record>& all) {
  const auto overtakes = [&own = record.contents()](const auto& entry) {
    const Record::Header& other = entry.second.header();
    return other.standing != Standing::Void && other.progress > 0 && other.contents.generation == own.generation &&
           other.contents.rank == own.rank && other.contents.step > own.step;
  };
  return record.has_any_in_place() && std::ranges::any_of(all, overtakes);
}

/// The files that a checkpoint of these offers would have, as an index into the records.
struct Catalogue {
  explicit Catalogue(const std::vector<std::vector<Offer>>& offers) {
    checkpoint::SavePlan plan = checkpoint::plan_save(offers);
    manifest = std::move(plan.manifest);
    for (int rank = 0; rank < std::ssize(offers); ++rank) {
      slots.push_back(checkpoint::lay_out_file(rank, offers[rank], plan.duties[rank]).slots);
      std::erase_if(slots.back(), [&](const auto& slot) { return offers[rank][slot.offer].range.count == 0; });
      if (offers[rank].empty()) manifest.files[rank].bytes = 0;
    }
  }

  Excerpt find(const checkpoint::FileRead& read) const {
    const auto after = std::ranges::upper_bound(slots[read.file], read.bytes.first, {}, &Slot::offset);
    const Slot& slot = *std::prev(after);
    return {read.file, static_cast<std::int64_t>(slot.offer), {read.bytes.first - slot.offset, read.bytes.count}};
  }

  using Slot = checkpoint::FileLayout::Slot;
  checkpoint::Manifest manifest;
  std::vector<std::vector<Slot>> slots;
};

}  // namespace

Restorer::Restorer(const checkpoint::Ranks& ranks, comm::Communicator& group, const ShelfLink& shelf,
                   std::vector<std::string> hosts)
    : ranks_(ranks), group_(group), hosts_(std::move(hosts)) {
  std::vector<Sighting> own;
  ranks.together([&] {
    for (const auto& [inode, file] : shelf.list()) {
      files_[inode] = comm::Mapping::of(file, /*keeps_file=*/true);
      if (auto record = Record::open(files_[inode])) records_.emplace(inode, std::move(*record));
    }
    if (std::ranges::find(hosts_, hosts_[ranks.rank()]) - hosts_.begin() != ranks.rank()) return;
    for (const auto& [inode, record] : records_) {
      const Standing standing = record.header().standing;
      if (standing == Standing::Void || is_overtaken(record, records_)) continue;
      const Record::Contents& contents = record.contents();
      own.push_back({inode, contents.generation, contents.step, contents.rank, contents.ranks,
                     standing != Standing::Written, ranks.rank()});
      // That it was committed still shows that the job had something to lose.
      if (standing == Standing::Spoilt) own.back().rank = kSpoiltRank;
    }
  });
  for (const std::string& text : ranks.all_gather(std::string(as_text(std::as_bytes(std::span(own)))))) {
    const std::size_t before = sightings_.size();
    sightings_.resize(before + text.size() / sizeof(Sighting));
    std::memcpy(static_cast<void*>(sightings_.data() + before), text.data(), text.size());
  }
  found_written_ = std::ranges::count(sightings_, kSpoiltRank, &Sighting::rank) > 0;
}

std::int64_t Restorer::next_generation() const {
  return sightings_.empty() ? 0 : std::ranges::max(sightings_, {}, &Sighting::generation).generation + 1;
}

std::string Restorer::loss() const {
  const std::string what = describe_loss(sightings_);
  return what + (found_written_ && !what.empty() ? ", since tensors were written after that step" : "");
}

std::optional<std::int64_t> Restorer::restore(std::int64_t earliest, const checkpoint::LoadSteps& steps) {
  for (const Candidate& candidate : find_candidates(sightings_, hosts_)) {
    if (candidate.step >= earliest && load(candidate, steps)) return candidate.step;
  }
  return std::nullopt;
}

std::string Restorer::read_offers(const Candidate& candidate) {
  std::string lines;
  for (const auto& [rank, sighting] : candidate.records) {
    if (sighting.seen_by != ranks_.rank()) continue;
    const Record& record = records_.at(sighting.inode);
    if (!is_intact(record, files_)) continue;
    record.header().standing = Standing::Committed;
    finish_update(record, files_);
    std::vector<Offer> offers = checkpoint::parse_offers(record.offers(0));
    std::ranges::move(checkpoint::parse_offers(record.offers(1)), std::back_inserter(offers));
    for (std::size_t index = 0; index < offers.size(); ++index) {
      const Place& place = record.places()[index];
      Offer& offer = offers[index];
      if (place.restless) restless_.insert(offer.names[0]);
      if (offer.checksum) offer.checksum = checkpoint::checksum(as_text(bytes_at(place, record, files_)));
    }
    lines += std::to_string(rank) + ' ' + checkpoint::print_offers(offers) + '\n';
  }
  return lines;
}

checkpoint::LoadSteps Restorer::inheriting(checkpoint::LoadSteps steps, const Record& record,
                                           const std::vector<Offer>& offers) const {
  std::map<std::string, std::size_t> by_name;
  for (std::size_t index = 0; index < offers.size(); ++index) by_name[offers[index].names[0]] = index;
  const auto inherit = [this, &record, &offers, by_name](const checkpoint::Part& part, at::ScalarType dtype) {
    const auto found = by_name.find(part.names[0]);
    if (found == by_name.end()) return at::Tensor();
    const Offer& offer = offers[found->second];
    const Place& place = record.places()[found->second];
    if (place.inode == 0 || offer.range != part.range || offer.grid != part.grid ||
        checkpoint::torch_dtype(offer.type.dtype) != dtype) {
      return at::Tensor();
    }
    std::byte* data = bytes_at(place, record, files_).data();
    comm::make_present(data, place.bytes, /*for_writing=*/true);
    const auto keep = [file = files_.at(place.inode)](void* /*data*/) {};
    return at::from_blob(data, {part.range.count}, keep, at::TensorOptions(dtype));
  };
  steps.describe = [describe = std::move(steps.describe), inherit] {
    checkpoint::JobState state = describe();
    state.inherit_state = inherit;
    return state;
  };
  return steps;
}

bool Restorer::load(const Candidate& candidate, const checkpoint::LoadSteps& steps) {
  // Finishing an update ends the step before it, which is the one to use unless this one is whole.
  const auto is_sound = [&](const auto& entry) {
    return entry.second.seen_by != ranks_.rank() || is_intact(records_.at(entry.second.inode), files_);
  };
  if (!candidate.is_committed) {
    const auto verdicts = ranks_.all_gather(std::ranges::all_of(candidate.records, is_sound) ? "" : "torn");
    if (std::ranges::count(verdicts, "torn") > 0) return false;
  }
  std::string own;
  ranks_.together([&] { own = read_offers(candidate); });
  restless_ = ranks_.unite(restless_);
  std::vector<std::vector<Offer>> offers(candidate.ranks);
  std::size_t intact = 0;
  for (const std::string& text : ranks_.all_gather(own)) {
    std::istringstream lines(text);
    std::string line;
    for (int rank = 0; lines >> rank && std::getline(lines, line); ++intact) {
      offers.at(rank) = checkpoint::parse_offers(line);
    }
  }
  found_written_ |= intact < candidate.records.size();

  const auto find = [&](const Excerpt& excerpt) {
    const Record& record = records_.at(candidate.records.at(static_cast<int>(excerpt.rank)).inode);
    const auto bytes = bytes_at(record.places()[excerpt.offer], record, files_);
    const auto wanted = bytes.subspan(excerpt.bytes.first, excerpt.bytes.count);
    if (wanted.size() > comm::page_bytes()) comm::make_present(wanted.data(), wanted.size(), /*for_writing=*/false);
    return std::span<const std::byte>(wanted);
  };
  std::optional<RemoteReads> remote;
  if (std::ranges::count(hosts_, hosts_[0]) < std::ssize(hosts_)) remote.emplace(group_, find);
  try {
    if (intact == 0) return false;
    const Catalogue catalogue(offers);
    const auto read = [&](const checkpoint::FileRead& wanted) {
      const int reader = candidate.records.at(wanted.file).seen_by;
      const Excerpt excerpt = catalogue.find(wanted);
      if (hosts_[reader] == hosts_[ranks_.rank()]) return wanted.sink(0, as_text(find(excerpt)));
      remote.value().read(reader, excerpt, wanted.sink);
    };
    const int rank = ranks_.rank();
    const bool has_own =
        candidate.ranks == ranks_.size() && !offers[rank].empty() && candidate.records.at(rank).seen_by == rank;
    const checkpoint::LoadSteps own_steps =
        has_own ? inheriting(steps, records_.at(candidate.records.at(rank).inode), offers[rank]) : steps;
    checkpoint::JobState state;
    ranks_.together([&] { state = own_steps.describe(); });
    const auto open = [&] { return checkpoint::Checkpoint{"the protected memory", catalogue.manifest, read}; };
    checkpoint::load_from(ranks_, std::move(state), open, own_steps);
    return true;
  } catch (const CheckpointError& error) {
    // Replicas did not make up for the ranks that are missing.
    if (std::cmp_less(intact, candidate.ranks) && error.kind() == CheckpointError::Kind::Unfit) return false;
    throw;
  }
}

}  // namespace shoal::survival
