#include "survive/memory/recorder.hpp"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "shoal/checkpoint/error.hpp"
#include "survive/memory/update.hpp"

namespace shoal::survival {
namespace {

using checkpoint::Listing;

constexpr std::size_t kAlignment = 64;

at::Tensor elements_of(const Listing::Entry& source) {
  return source.tensor.detach().reshape(-1).narrow(0, source.range.first, source.range.count);
}

void copy_source(const Listing::Entry& source, std::byte* to) {
  constexpr std::int64_t kFewElements = 1 << 16;
  const at::Tensor& tensor = source.tensor;
  const auto [first, count] = source.range;
  if (count == 0) return;
  if (count < kFewElements && tensor.is_cpu() && tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg()) {
    const auto* from = static_cast<const std::byte*>(tensor.const_data_ptr()) + first * tensor.element_size();
    std::memcpy(to, from, count * tensor.element_size());
  } else {
    at::from_blob(to, {count}, tensor.scalar_type()).copy_(elements_of(source));
  }
}

/// Returns whether it had other bytes.
bool overwrite(const Listing::Entry& target, std::span<std::byte> bytes) {
  const at::Tensor present = elements_of(target).cpu().resolve_conj().resolve_neg().contiguous();
  const void* const data = present.const_data_ptr();
  if (bytes.empty() || data == bytes.data() || std::memcmp(data, bytes.data(), bytes.size()) == 0) return false;
  const at::Tensor whole = target.tensor.detach().contiguous();
  whole.view(-1)
      .narrow(0, target.range.first, target.range.count)
      .copy_(at::from_blob(bytes.data(), {target.range.count}, whole.scalar_type()));
  if (!target.tensor.is_contiguous()) target.tensor.detach().copy_(whole);
  return true;
}

Record::Section take(Record::Contents& contents, std::size_t bytes) {
  const Record::Section section{contents.bytes, static_cast<std::int64_t>(bytes)};
  contents.bytes += static_cast<std::int64_t>(comm::round_up(bytes, kAlignment));
  return section;
}

}  // namespace

Recorder::Recorder(std::shared_ptr<HeldFilesClient> held_files, int rank, int ranks)
    : held_files_(std::move(held_files)), rank_(rank), ranks_(ranks), tensor_files_([this](HeldFilesClient::File file) {
        held_files_->hold(generation_, std::array{std::move(file)});
      }) {}

void Recorder::begin_generation(std::int64_t generation, std::set<std::string> always_copied) {
  generation_ = generation;
  always_copied_ = std::move(always_copied);
}

void Recorder::adopt(const checkpoint::JobState& state) {
  listings_[0] = checkpoint::list_tensors(state);
  std::size_t count = state.model.size();
  for (const checkpoint::OptimizerState& optimizer : state.optimizers) {
    for (const auto& [index, own] : optimizer.states) count += own.elementwise.size();
  }
  tensors_.clear();
  tensors_.reserve(count);
  std::map<std::size_t, const StateTensor*> parameters;
  for (std::size_t index = 0; index < state.model.size(); ++index) {
    if (state.model[index].is_parameter)
      parameters[index] = &tensors_.emplace_back(StateTensor{state.model[index].tensor});
  }
  for (const checkpoint::OptimizerState& optimizer : state.optimizers) {
    for (const auto& [index, own] : optimizer.states) {
      for (const auto& [key, tensor] : own.elementwise) {
        if (parameters.contains(index)) tensors_.push_back({tensor, parameters[index]});
      }
    }
  }
  std::map<const void*, StateTensor*> by_identity;
  for (StateTensor& tracked : tensors_) by_identity[tracked.tensor.unsafeGetTensorImpl()] = &tracked;
  tensor_of_.clear();
  for (const Listing::Entry& source : listings_[0].entries) {
    const auto found = by_identity.find(source.tensor.unsafeGetTensorImpl());
    StateTensor* tracked = found == by_identity.end() ? nullptr : found->second;
    if (tracked != nullptr && tracked->name.empty()) tracked->name = source.name;
    tensor_of_.push_back(tracked);
  }
}

bool Recorder::must_copy(const StateTensor& tracked) const {
  return always_copied_.contains(tracked.name) || (tracked.owner != nullptr && must_copy(*tracked.owner));
}

std::vector<MemoryRegion> Recorder::place_tensors(Journal& next) {
  // A write that follows an update unannounced also shows at the next update, but then this record has been wrong.
  constexpr int kWaryRecords = 2;
  tensor_files_.drop_fork_copies();
  std::vector<MemoryRegion> regions;
  for (StateTensor& tracked : tensors_) {
    tracked.region = Entry::kCopied;
    if (tracked.name.empty() || must_copy(tracked)) continue;
    if (tracked.owner != nullptr && tracked.owner->region == Entry::kCopied) continue;
    const std::optional<Location> location = tensor_files_.put(tracked.tensor);
    if (!location) continue;
    const std::uint64_t digest = journal() != nullptr
                                     ? journal()->check(tracked.tensor, records_written_ < kWaryRecords)
                                     : digest_of(extent_of(tracked.tensor));
    if (must_copy(tracked) || !next.add(tracked.tensor, tracked.name, tracked.owner == nullptr, digest)) continue;
    tracked.region = static_cast<int>(regions.size());
    regions.push_back({.live = *location, .digest = digest});
  }
  return regions;
}

void Recorder::survey(const Snapshot& snapshot) {
  const fsdp::Unobserved own_writes;
  if (snapshot.is_new) adopt(snapshot.state);
  auto first = std::make_unique<Journal>(tensor_files_, always_copied_);
  place_tensors(*first);
  journals_.at(newest_) = std::move(first);
}

void Recorder::write(std::int64_t serial, std::int64_t step, const Snapshot& snapshot) {
  const fsdp::Unobserved own_writes;
  if (snapshot.is_new) adopt(snapshot.state);
  listings_[1] = checkpoint::list_documents(snapshot.state);
  auto next = std::make_unique<Journal>(tensor_files_, always_copied_);
  const std::vector<MemoryRegion> regions = place_tensors(*next);
  std::optional<Record>& record = records_.at(1 - newest_);
  fill(record, {generation_, serial, step, rank_, ranks_, choose_chunk_bytes()}, regions);
  next->attach(record.value());
  newest_ = 1 - newest_;
  journals_.at(newest_) = std::move(next);
  names_.clear();
  for (const Listing& listing : listings_) {
    if (records_written_ == 0)
      std::ranges::transform(listing.entries, std::back_inserter(names_), &Listing::Entry::name);
  }
  listings_[1] = {};
  ++records_written_;
}

void Recorder::commit() {
  all_written_.reset();
  const std::optional<Record>& record = records_.at(newest_);
  if (!record || record->header().state != RecordState::Written) return;
  record->header().state = RecordState::Committed;
  if (const std::optional<Record>& older = records_.at(1 - newest_)) older->header().state = RecordState::Empty;
  tensor_files_.copies().drop_idle();
  tensor_files_.codes().drop_idle();
  journals_.at(1 - newest_).reset();
}

void Recorder::release_older_for(std::span<const std::byte> written) {
  Journal* const older = journals_.at(1 - newest_).get();
  if (older == nullptr || !older->needs(written)) return;
  // A rank that is far behind may be waiting for this one.
  constexpr std::chrono::seconds kPatience{1};
  try {
    if (const auto request = std::exchange(all_written_, std::nullopt); request && request->wait_for(kPatience))
      return commit();
  } catch (const comm::Error&) {
    // The next call of the job's will say so.
  }
  older->before_write(written);
}

void Recorder::before_write(const at::Tensor& tensor, fsdp::Write write) {
  if (journal() == nullptr) return;
  const std::span<const std::byte> written = extent_of(tensor);
  release_older_for(written);
  journal()->before_write(written);
  const bool were_carried = spent_gradients_.are_carried();
  spent_gradients_.before_write(tensor, write);
  const std::optional<Record>& record = records_.at(newest_);
  if (record && spent_gradients_.are_carried() != were_carried) record->header().state = RecordState::Invalid;
}

void Recorder::step(const fsdp::FusedBatch& batch) {
  if (journal() == nullptr) return fsdp::step_batch(batch);
  for (const auto list : fsdp::FusedBatch::kLists) {
    for (const at::Tensor& tensor : batch.*list) release_older_for(extent_of(tensor));
  }
  if (!journals_.at(1 - newest_)) return journal()->step(batch);
  // Logging would use the gradients' buffers again, which the older record still needs.
  for (const auto list : fsdp::FusedBatch::kLists) {
    for (const at::Tensor& tensor : batch.*list) journal()->before_write(extent_of(tensor));
  }
  fsdp::step_batch(batch);
}

bool Recorder::revert(const Snapshot& snapshot) {
  if (snapshot.is_new) adopt(snapshot.state);
  const Record& record = records_.at(newest_).value();
  const auto refuse = [](const std::string& what) {
    throw CheckpointError(CheckpointError::Kind::Unfit, what +
                                                            " since protect restored it, so the job cannot go on as it "
                                                            "was. Make such changes before protect, or only in a run "
                                                            "whose steps_done is 0");
  };
  if (!record.updates().empty()) journal()->detach();
  if (!rewind(record, tensor_files_.files())) refuse("the state has been written through NumPy or a raw pointer");
  std::map<std::string, std::size_t> entries;
  for (std::size_t entry = 0; entry < names_.size(); ++entry) entries[names_[entry]] = entry;
  bool has_changed = false;
  const std::array listings{listings_[0], checkpoint::list_documents(snapshot.state)};
  for (const Listing& listing : listings) {
    const bool is_document = &listing != listings.data();
    for (std::size_t index = 0; index < listing.entries.size(); ++index) {
      const Listing::Entry& target = listing.entries[index];
      const auto found = entries.find(target.name);
      const auto bytes = found == entries.end()
                             ? std::span<std::byte>()
                             : bytes_at(record.location_of(found->second), record, tensor_files_.files());
      const StateTensor* tracked = is_document ? nullptr : tensor_of_[index];
      if (std::ssize(bytes) == target.range.count * target.tensor.element_size()) {
        has_changed |= overwrite(target, bytes) && tracked != nullptr;
      } else if (tracked != nullptr) {
        refuse(target.name + " has been added, or has changed its size,");
      }
    }
  }
  return has_changed;
}

void Recorder::seal() {
  const fsdp::Unobserved own_writes;
  std::set<std::uint64_t> needed;
  for (std::size_t turn = 0; turn < records_.size(); ++turn) {
    if (!journals_.at(turn)) continue;
    journals_.at(turn)->detach();
    if (const std::optional<Record>& record = records_.at(turn)) {
      for (const MemoryRegion& region : record->regions()) needed.insert(region.home().inode);
    }
  }
  for (const std::uint64_t inode : tensor_files_.keep_only(needed)) held_files_->release(inode);
  tensor_of_.clear();
  tensors_.clear();
  listings_ = {};
}

void Recorder::write_whole(std::optional<Record>& record) {
  const Record& last = records_.at(newest_).value();
  Record::Contents contents = last.contents();
  std::vector<MemoryRegion> regions;
  for (const MemoryRegion& region : last.regions())
    regions.push_back(
        {.live = {0, take(contents, region.live.bytes).offset, region.live.bytes}, .digest = region.digest});
  make_room(record, contents.bytes);
  const Record& whole = record.value();
  std::copy(last.at(Record::kHeaderBytes), last.at(last.contents().bytes), whole.at(Record::kHeaderBytes));
  whole.contents() = contents;
  std::ranges::copy(regions, whole.regions().begin());
  for (std::size_t index = 0; index < regions.size(); ++index) {
    const std::span<const std::byte> bytes = bytes_at(last.regions()[index].home(), last, tensor_files_.files());
    std::ranges::copy(bytes, whole.at(regions[index].live.offset));
  }
}

void Recorder::fill(std::optional<Record>& record, Record::Contents contents,
                    const std::vector<MemoryRegion>& regions) {
  contents.bytes = Record::kHeaderBytes;
  contents.undo = take(contents, regions.empty() ? 0 : kChangedOperands * contents.chunk_bytes);
  std::vector<Entry> entries;
  std::vector<const Listing::Entry*> sources;
  for (const Listing& listing : listings_) {
    for (const Listing::Entry& source : listing.entries) {
      const StateTensor* tracked = sources.size() < tensor_of_.size() ? tensor_of_[sources.size()] : nullptr;
      const std::int64_t width = source.tensor.element_size();
      Entry& entry = entries.emplace_back(Entry{.bytes = source.range.count * width});
      if (tracked != nullptr && tracked->region != Entry::kCopied) {
        entry.region = tracked->region;
        entry.offset = source.range.first * width;
      } else {
        entry.offset = take(contents, entry.bytes).offset;
        entry.must_copy = tracked != nullptr && always_copied_.contains(tracked->name);
      }
      sources.push_back(&source);
    }
  }
  contents.entries = take(contents, std::span(entries).size_bytes());
  contents.regions = take(contents, std::span(regions).size_bytes());
  contents.updates = take(contents, regions.size() / kChangedOperands * sizeof(Update));
  contents.indexes = {take(contents, listings_[0].index.size()), take(contents, listings_[1].index.size())};

  make_room(record, contents.bytes);
  const Record& filled = record.value();
  filled.contents() = contents;
  std::ranges::copy(entries, filled.entries().begin());
  std::ranges::copy(regions, filled.regions().begin());
  for (std::size_t list = 0; list < listings_.size(); ++list) {
    const std::string& index = listings_.at(list).index;
    std::memcpy(filled.at(contents.indexes.at(list).offset), index.data(), index.size());
  }
  for (std::size_t index = 0; index < entries.size(); ++index) {
    if (entries[index].region == Entry::kCopied) copy_source(*sources[index], filled.at(entries[index].offset));
  }
  filled.header().state = RecordState::Written;
}

void Recorder::make_room(std::optional<Record>& record, std::int64_t bytes) {
  // Pages that are never touched cost nothing.
  constexpr std::int64_t kSlack = std::int64_t{1} << 20;
  if (record) record->header().state = RecordState::Empty;
  if (!record || static_cast<std::int64_t>(record->file()->bytes()) < bytes) {
    if (record) held_files_->release(record->inode());
    record.reset();
    record = Record::make(bytes + bytes / 4 + kSlack);
    comm::make_present(record->at(0), bytes, /*for_writing=*/true);
    held_files_->hold(generation_, std::array{record->file()});
  }
  record->header().progress = 0;
  record->header().update_count = 0;
}

}  // namespace shoal::survival
