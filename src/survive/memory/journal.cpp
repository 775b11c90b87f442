#include "survive/memory/journal.hpp"

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "fsdp/runtime/relocation.hpp"
#include "survive/memory/update.hpp"

namespace shoal::survival {

std::span<const std::byte> extent_of(const at::Tensor& tensor) {
  return {static_cast<const std::byte*>(fsdp::address_of(tensor)),
          at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.element_size())};
}

std::ranges::subrange<Journal::Places::iterator> Journal::overlapping(std::span<const std::byte> bytes) {
  auto first = places_.upper_bound(bytes.data());
  if (first != places_.begin() && std::prev(first)->first + std::prev(first)->second.bytes > bytes.data()) --first;
  return {first, places_.lower_bound(bytes.data() + std::max<std::size_t>(bytes.size(), 1))};
}

Journal::Place* Journal::find(const at::Tensor& tensor) {
  const auto found = places_.find(extent_of(tensor).data());
  return found != places_.end() && found->second.bytes == tensor.nbytes() ? &found->second : nullptr;
}

bool Journal::add(const at::Tensor& tensor, const std::string& name, bool is_parameter, std::uint64_t digest) {
  const std::span<const std::byte> bytes = extent_of(tensor);
  if (!overlapping(bytes).empty()) return false;
  places_[bytes.data()] = {tensor.variable_data(), bytes.size(), name, is_parameter, regions_++, nullptr, digest};
  return true;
}

void Journal::expect(Place& place, std::uint64_t actual) {
  if (std::exchange(place.expected, std::nullopt).value_or(actual) != actual) unannounced_.insert(place.name);
}

void Journal::move(const std::byte* data, Place& place) {
  std::byte* copy = nullptr;
  if (record_ && !place.has_moved) copy = copies_.emplace_back(files_.copies().take(place.bytes)).get();
  if (copy != nullptr || place.expected) expect(place, digest_of({data, place.bytes}, copy));
  place.has_moved = true;
  if (copy == nullptr) return;
  MemoryRegion& region = place.gradient != nullptr ? *place.gradient : record_->regions()[place.region];
  region.move_to(files_.locate({copy, place.bytes}).value());
}

bool Journal::needs(std::span<const std::byte> written) {
  return std::ranges::any_of(overlapping(written), [](const auto& entry) { return !entry.second.has_moved; });
}

void Journal::before_write(std::span<const std::byte> written) {
  for (auto& [data, place] : overlapping(written)) move(data, place);
}

std::optional<std::array<Journal::Place*, kChangedOperands>> Journal::log(const fsdp::FusedBatch& batch,
                                                                          std::size_t index, bool is_first) {
  const at::Tensor& parameter = batch.parameters[index];
  const std::array changed{find(parameter), find(batch.averages[index]), find(batch.squares[index])};
  const auto is_fresh = [](const Place* place) {
    return place != nullptr && place->gradient == nullptr && !place->has_moved && !place->is_updated;
  };
  // A maximum has forgotten what it was.
  if (!record_ || !batch.maxima.empty() || !std::ranges::all_of(changed, is_fresh)) return std::nullopt;
  if (!overlapping(extent_of(batch.gradients[index])).empty()) return std::nullopt;

  const at::Tensor gradient = files_.put_gradient(batch.gradients[index], extent_of(parameter).data());
  const std::span<const std::byte> bytes = extent_of(gradient);
  const auto room = static_cast<std::size_t>(room_for_codes(std::ssize(bytes), parameter.scalar_type()));
  const std::byte* codes = codes_.emplace_back(files_.codes().take(room)).get();
  Update& update = record_->room_for_updates()[record_->header().update_count];
  update = {{changed[0]->region, changed[1]->region, changed[2]->region},
            {files_.locate(bytes).value()},
            files_.locate({codes, room}).value(),
            parameter.scalar_type(),
            batch.settings,
            is_first};
  ++record_->header().update_count;
  places_[bytes.data()] = {.alive = gradient, .bytes = bytes.size(), .gradient = &update.gradient};
  for (Place* place : changed) place->is_updated = true;
  return changed;
}

void Journal::step(const fsdp::FusedBatch& batch) {
  std::vector<std::array<Place*, kChangedOperands>> logged;
  fsdp::FusedBatch rest{batch.settings};
  for (std::size_t index = 0; index < batch.parameters.size(); ++index) {
    if (const auto changed = log(batch, index, logged.empty())) {
      logged.push_back(*changed);
      continue;
    }
    for (const auto list : fsdp::FusedBatch::kLists) {
      if (!(batch.*list).empty()) (rest.*list).push_back((batch.*list)[index]);
    }
  }
  if (record_ && !logged.empty()) {
    const std::size_t first = record_->updates().size() - logged.size();
    const std::vector<UpdateResult> results = make_updates(*record_, files_.files(), first);
    for (std::size_t index = 0; index < logged.size(); ++index) {
      for (std::size_t operand = 0; operand < kChangedOperands; ++operand) {
        expect(*logged[index].at(operand), results[index].before.at(operand));
        logged[index].at(operand)->expected = results[index].after.at(operand);
      }
      // The first steps have the most escapes.
      if (!std::has_single_bit(static_cast<std::uint64_t>(batch.settings.step))) continue;
      const std::span<std::byte> codes = bytes_at(record_->updates()[first + index].codes, *record_, files_.files());
      give_back(codes.subspan(results[index].code_bytes));
    }
  }
  if (rest.parameters.empty()) return;
  for (const auto list : fsdp::FusedBatch::kLists) {
    if (list == &fsdp::FusedBatch::gradients) continue;
    for (const at::Tensor& tensor : rest.*list) before_write(extent_of(tensor));
  }
  fsdp::step_batch(rest);
  // The next turn's updates will be logged, so it matters whether more follows this one.
  for (const at::Tensor& parameter : rest.parameters) {
    if (Place* place = find(parameter)) place->expected = digest_of(extent_of(parameter));
  }
}

bool Journal::has_written_parameters() const {
  return std::ranges::any_of(places_,
                             [](const auto& entry) { return entry.second.is_parameter && entry.second.has_moved; });
}

std::uint64_t Journal::check(const at::Tensor& tensor, bool rereads) {
  Place* const place = find(tensor);
  if (place != nullptr && place->is_updated && place->expected && !rereads) return *place->expected;
  const std::uint64_t digest = digest_of(extent_of(tensor));
  if (place != nullptr && place->expected) {
    expect(*place, digest);
    place->expected = digest;
  }
  return digest;
}

void Journal::detach() {
  if (record_) {
    for (auto& [data, place] : places_) {
      if (place.gradient == nullptr) move(data, place);
    }
    take_back(*record_, files_.files());
  }
  places_.clear();
  codes_.clear();
}

}  // namespace shoal::survival
