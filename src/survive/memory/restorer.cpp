#include "survive/memory/restorer.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

#include "shoal/checkpoint/error.hpp"
#include "survive/memory/remote_reads.hpp"
#include "survive/memory/update.hpp"

namespace shoal::survival {
namespace {

std::string_view as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace

Restorer::Restorer(const checkpoint::Ranks& ranks, comm::Communicator& group, Recorder& recorder,
                   std::vector<std::string> hosts)
    : ranks_(ranks), group_(group), tensor_files_(recorder.tensor_files()), hosts_(std::move(hosts)) {
  std::vector<FoundRecord> own;
  ranks.together([&] {
    for (const auto& [inode, file] : recorder.held_files().list()) {
      files_[inode] = comm::Mapping::of(file, /*keeps_file=*/true);
      if (auto record = Record::open(files_[inode])) records_.emplace(inode, std::move(*record));
    }
    if (std::ranges::find(hosts_, hosts_[ranks.rank()]) - hosts_.begin() != ranks.rank()) return;
    for (const auto& [inode, record] : records_) {
      const RecordState state = record.header().state;
      if (state == RecordState::Empty) continue;
      const Record::Contents& contents = record.contents();
      own.push_back({inode, contents.generation, contents.serial, contents.step, contents.rank, contents.ranks,
                     state != RecordState::Written, ranks.rank()});
      // That it was committed still shows that the job had something to lose.
      if (state == RecordState::Invalid) own.back().rank = kInvalidRank;
    }
  });
  for (const auto& some : ranks.all_gather(own)) std::ranges::copy(some, std::back_inserter(found_));
  found_written_ = std::ranges::count(found_, kInvalidRank, &FoundRecord::rank) > 0;
}

std::int64_t Restorer::next_generation() const {
  return found_.empty() ? 0 : std::ranges::max(found_, {}, &FoundRecord::generation).generation + 1;
}

std::string Restorer::loss() const {
  const std::string what = describe_loss(found_);
  return what +
         (found_written_ && !what.empty() ? ", since tensors were changed in a way that Shoal could not see" : "");
}

std::optional<std::int64_t> Restorer::restore(std::int64_t earliest, const checkpoint::LoadSteps& steps) {
  for (const Candidate& candidate : find_candidates(found_, hosts_)) {
    if (candidate.step >= earliest && load(candidate, steps)) return candidate.step;
  }
  return std::nullopt;
}

std::map<int, std::string> Restorer::read_indexes(const Candidate& candidate) {
  std::map<int, std::string> indexes;
  for (const auto& [rank, each] : candidate.records) {
    if (each.seen_by != ranks_.rank()) continue;
    const Record& record = records_.at(each.inode);
    if (!rewind(record, files_)) continue;
    const auto bytes = [&](std::size_t entry, const std::string& name) {
      if (record.entries()[entry].must_copy) always_copied_.insert(name);
      return as_text(bytes_at(record.location_of(entry), record, files_));
    };
    indexes[rank] = checkpoint::complete_index(std::array{record.index(0), record.index(1)}, bytes);
  }
  return indexes;
}

std::shared_ptr<std::byte> Restorer::adopt(const Record& record, std::size_t entry) const {
  const Location location = record.location_of(entry);
  if (location.inode == 0 || record.regions()[record.entries()[entry].region].has_moved) return nullptr;
  std::byte* data = bytes_at(location, record, files_).data();
  return tensor_files_.guard({files_.at(location.inode), data}, location.bytes);
}

bool Restorer::load(const Candidate& candidate, const checkpoint::LoadSteps& steps) {
  std::map<int, std::string> own;
  ranks_.together([&] { own = read_indexes(candidate); });
  always_copied_ = ranks_.unite(always_copied_);
  checkpoint::MemoryCheckpoint source{std::vector<std::string>(candidate.ranks)};
  std::size_t intact = 0;
  for (auto& some : ranks_.all_gather(own)) {
    for (auto& [rank, index] : some) source.indexes.at(rank) = std::move(index);
    intact += some.size();
  }
  found_written_ |= intact < candidate.records.size();
  if (intact < candidate.records.size() && !candidate.is_committed) return false;

  const auto find = [&](const EntryRange& range) {
    const Record& record = records_.at(candidate.records.at(static_cast<int>(range.rank)).inode);
    const auto bytes = bytes_at(record.location_of(range.entry), record, files_);
    const auto wanted = bytes.subspan(range.bytes.first, range.bytes.count);
    if (wanted.size() > comm::page_bytes()) comm::make_present(wanted.data(), wanted.size(), /*for_writing=*/false);
    return std::span<const std::byte>(wanted);
  };
  std::optional<RemoteReads> remote;
  if (std::ranges::count(hosts_, hosts_[0]) < std::ssize(hosts_)) remote.emplace(group_, find);
  if (intact == 0) return false;
  const int rank = ranks_.rank();
  source.read = [&](const EntryRange& range, const checkpoint::Sink& sink) {
    const int reader = candidate.records.at(static_cast<int>(range.rank)).seen_by;
    hosts_[reader] == hosts_[rank] ? sink(0, as_text(find(range))) : remote.value().read(reader, range, sink);
  };
  // A rank takes over the tensors that its own record has in place, instead of copying them.
  if (candidate.ranks == ranks_.size() && own.contains(rank)) {
    source.adopt = [&](std::size_t entry) { return adopt(records_.at(candidate.records.at(rank).inode), entry); };
  }
  try {
    checkpoint::load_from_memory(ranks_, source, steps);
    return true;
  } catch (const CheckpointError& error) {
    // Replicas did not make up for the ranks that are missing.
    if (std::cmp_less(intact, candidate.ranks) && error.kind() == CheckpointError::Kind::Unfit) return false;
    throw;
  }
}

}  // namespace shoal::survival
