#include "survive/memory/recorder.hpp"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "survive/memory/update.hpp"

namespace shoal::survival {
namespace {

using checkpoint::Listing;

constexpr std::size_t kAlignment = 64;

void copy_source(const Listing::Entry& source, std::byte* to) {
  constexpr std::int64_t kFewElements = 1 << 16;
  const at::Tensor& tensor = source.tensor;
  const auto [first, count] = source.range;
  if (count == 0) return;
  if (count < kFewElements && tensor.is_cpu() && tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg()) {
    const auto* from = static_cast<const std::byte*>(tensor.const_data_ptr()) + first * tensor.element_size();
    std::memcpy(to, from, count * tensor.element_size());
  } else {
    at::from_blob(to, {count}, tensor.scalar_type()).copy_(tensor.detach().reshape(-1).narrow(0, first, count));
  }
}

}  // namespace

void Recorder::begin_generation(std::int64_t generation, std::set<std::string> always_copied) {
  generation_ = generation;
  always_copied_ = std::move(always_copied);
}

void Recorder::invalidate_last() {
  if (const std::optional<Record>& last = records_.at(newest_)) last->header().state = RecordState::Invalid;
}

void Recorder::copy_from_now_on(StateTensor& tracked) {
  always_copied_.insert(tracked.name);
  tracked.location.reset();
}

void Recorder::prepare(bool defers, const std::vector<at::Tensor>& written) {
  tensor_files_.drop_fork_copies();
  const std::optional<Record>& last = records_.at(newest_);
  if (!last) return;
  std::set<const void*> addresses;
  for (const at::Tensor& tensor : written) addresses.insert(tensor.const_data_ptr());
  const std::span<const Location> locations = last->locations();
  for (std::size_t index = 0; index < tensor_of_.size(); ++index) {
    StateTensor* tracked = tensor_of_[index];
    if (locations[index].inode == 0 || tracked == nullptr) continue;
    const bool changed = addresses.contains(tracked->tensor.const_data_ptr()) ||
                         digest_of(bytes_at(locations[index], *last, tensor_files_.files())) != locations[index].digest;
    if (changed) copy_from_now_on(*tracked);
    if (changed || (!defers && !tracked->is_frozen)) invalidate_last();
  }
}

void Recorder::adopt(const checkpoint::JobState& state) {
  listings_[0] = checkpoint::list_tensors(state);
  tensors_.clear();
  for (const checkpoint::LocalTensor& local : state.model) {
    if (local.is_parameter) tensors_.push_back({local.tensor, {}, !local.tensor.requires_grad()});
  }
  for (const checkpoint::OptimizerState& optimizer : state.optimizers) {
    for (const auto& [index, own] : optimizer.states) {
      for (const auto& [key, tensor] : own.elementwise) tensors_.push_back({tensor});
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

void Recorder::locate_tensors(bool defers) {
  for (StateTensor& tracked : tensors_) {
    const bool may_stay = (defers || tracked.is_frozen) && !always_copied_.contains(tracked.name);
    tracked.location = may_stay ? tensor_files_.put(tracked.tensor) : std::nullopt;
  }
}

std::vector<Update> Recorder::divide(const std::vector<fsdp::FusedBatch>& batches) {
  std::multimap<const void*, StateTensor*> by_address;
  for (StateTensor& tracked : tensors_) {
    if (tracked.location) by_address.emplace(tracked.tensor.const_data_ptr(), &tracked);
  }
  std::set<const void*> in_last_record;
  for (const at::Tensor& tensor : kept_alive_.at(newest_)) in_last_record.insert(tensor.const_data_ptr());

  std::vector<Update> updates;
  for (const fsdp::FusedBatch& batch : batches) {
    for (std::size_t index = 0; index < batch.parameters.size(); ++index) {
      const at::Tensor& parameter = batch.parameters[index];
      const at::Tensor& gradient = batch.gradients[index];
      if (parameter.numel() == 0) continue;
      std::vector<at::Tensor> changed{parameter, batch.averages[index], batch.squares[index]};
      if (!batch.maxima.empty()) changed.push_back(batch.maxima[index]);

      Update update{.dtype = parameter.scalar_type(), .settings = batch.settings};
      bool stays = gradient.dtype() == parameter.dtype() && gradient.numel() == parameter.numel();
      for (std::size_t operand = 0; operand < changed.size() && stays; ++operand) {
        const at::Tensor& tensor = changed[operand];
        const auto found = by_address.find(tensor.const_data_ptr());
        stays = found != by_address.end() && found->second->location && tensor.is_contiguous() &&
                tensor.dtype() == parameter.dtype() && found->second->tensor.nbytes() == parameter.nbytes();
        if (stays) update.operands.at(operand) = *found->second->location;
      }
      if (stays) {
        Location& location = update.operands[Update::Gradient];
        gradients_.push_back(tensor_files_.put_gradient(gradient, parameter.const_data_ptr(), location));
        updated_.push_back(parameter);
        updates.push_back(update);
        continue;
      }
      for (const at::Tensor& tensor : changed) {
        const auto [first, end] = by_address.equal_range(tensor.const_data_ptr());
        for (auto entry = first; entry != end; ++entry) copy_from_now_on(*entry->second);
        if (in_last_record.contains(tensor.const_data_ptr())) invalidate_last();
      }
      fsdp::FusedBatch now{batch.settings, {parameter}, {gradient}, {changed[1]}, {changed[2]}};
      if (!batch.maxima.empty()) now.maxima = {changed[3]};
      fsdp::step_batch(now);
    }
  }
  return updates;
}

void Recorder::write(std::int64_t step, Snapshot snapshot) {
  step_ = step;
  if (snapshot.is_new) adopt(snapshot.state);
  listings_[1] = checkpoint::list_documents(snapshot.state);
  locate_tensors(snapshot.defers);
  const std::vector<Update> updates = divide(snapshot.batches);

  std::vector<HeldFilesClient::File> files;
  for (const auto& [inode, file] : tensor_files_.files()) {
    if (handed_over_.insert(inode).second) files.push_back(file);
  }
  held_files_->hold(generation_, files);
  const std::size_t next = 1 - newest_;
  fill(records_.at(next), updates, /*copies_all=*/false);
  newest_ = next;
  kept_alive_.at(next).clear();
  for (const StateTensor& tracked : tensors_) {
    if (tracked.location) kept_alive_.at(next).push_back(tracked.tensor.variable_data());
  }
}

void Recorder::commit() {
  const Record& record = records_.at(newest_).value();
  record.header().state = RecordState::Committed;
  if (const std::optional<Record>& older = records_.at(1 - newest_)) older->header().state = RecordState::Empty;
  kept_alive_.at(1 - newest_).clear();
  finish_update(record, tensor_files_.files());
  for (const at::Tensor& parameter : std::exchange(updated_, {})) parameter.unsafeGetTensorImpl()->bump_version();
  gradients_.clear();
}

void Recorder::seal() {
  const std::optional<Record>& last = records_.at(newest_);
  if (!last || last->header().state != RecordState::Committed || !last->header().settled) return;
  if (!last->has_any_in_place() || !is_intact(*last, tensor_files_.files())) return;
  Record::Contents contents = last->contents();
  std::vector<Location> locations(last->locations().begin(), last->locations().end());
  for (Location& location : locations) {
    if (std::exchange(location.inode, 0) == 0) continue;
    location.offset = contents.bytes;
    contents.bytes += static_cast<std::int64_t>(comm::round_up(location.bytes, kAlignment));
  }
  contents.updates = {};

  std::optional<Record>& next = records_.at(1 - newest_);
  make_room(next, contents.bytes);
  const Record& whole = next.value();
  std::copy(last->at(Record::kHeaderBytes), last->at(last->contents().bytes), whole.at(Record::kHeaderBytes));
  whole.contents() = contents;
  std::ranges::copy(locations, whole.locations().begin());
  for (std::size_t index = 0; index < locations.size(); ++index) {
    const Location& old = last->locations()[index];
    if (old.inode != 0)
      std::ranges::copy(bytes_at(old, *last, tensor_files_.files()), whole.at(locations[index].offset));
  }
  whole.header().settled = true;
  whole.header().state = RecordState::Committed;
  last->header().state = RecordState::Empty;
  newest_ = 1 - newest_;

  for (const std::uint64_t inode : std::exchange(handed_over_, {})) held_files_->release(inode);
  tensor_files_.forget_files();
  tensor_of_.clear();
  tensors_.clear();
  listings_ = {};
  kept_alive_ = {};
}

void Recorder::write_whole(std::optional<Record>& record) { fill(record, {}, /*copies_all=*/true); }

void Recorder::fill(std::optional<Record>& record, const std::vector<Update>& updates, bool copies_all) {
  Record::Contents contents{generation_, step_, rank_, ranks_, updates.empty() ? 0 : choose_chunk_bytes()};
  contents.bytes = Record::kHeaderBytes;
  const auto take = [&](std::size_t bytes) {
    const Record::Section section{contents.bytes, static_cast<std::int64_t>(bytes)};
    contents.bytes += static_cast<std::int64_t>(comm::round_up(bytes, kAlignment));
    return section;
  };
  contents.undo = take(kChangedOperands * contents.chunk_bytes);
  std::vector<Location> locations;
  std::vector<const Listing::Entry*> sources;
  for (const Listing& listing : listings_) {
    for (const Listing::Entry& source : listing.entries) {
      const StateTensor* tracked = sources.size() < tensor_of_.size() ? tensor_of_[sources.size()] : nullptr;
      const std::int64_t width = source.tensor.element_size();
      Location& location = locations.emplace_back(Location{.bytes = source.range.count * width});
      if (tracked != nullptr && tracked->location && !copies_all) {
        location.inode = tracked->location->inode;
        location.offset = tracked->location->offset + source.range.first * width;
      } else {
        location.offset = take(location.bytes).offset;
        location.must_copy = tracked != nullptr && always_copied_.contains(tracked->name);
      }
      sources.push_back(&source);
    }
  }
  contents.locations = take(std::span(locations).size_bytes());
  contents.updates = take(std::span(updates).size_bytes());
  contents.indexes = {take(listings_[0].index.size()), take(listings_[1].index.size())};

  make_room(record, contents.bytes);
  const Record& filled = record.value();
  filled.contents() = contents;
  std::ranges::copy(locations, filled.locations().begin());
  std::ranges::copy(updates, filled.updates().begin());
  for (std::size_t list = 0; list < listings_.size(); ++list) {
    const std::string& index = listings_.at(list).index;
    std::memcpy(filled.at(contents.indexes.at(list).offset), index.data(), index.size());
  }
  for (std::size_t index = 0; index < locations.size(); ++index) {
    if (locations[index].inode == 0) copy_source(*sources[index], filled.at(locations[index].offset));
  }
  // Without an update the digests can be taken now.
  if (updates.empty()) finish_update(filled, tensor_files_.files());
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
  record->header().settled = false;
}

}  // namespace shoal::survival
