#include "survive/memory/update.hpp"

#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <cstring>
#include <vector>

namespace shoal::survival {
namespace {

/// The kernel takes the last elements of a tensor one by one, which rounds differently. Cuts at multiples of this leave
/// it the same last elements.
constexpr std::int64_t kCutBytes = 1024;

struct Segment {
  const Update* update = nullptr;
  std::int64_t offset = 0;
  std::int64_t bytes = 0;
};

using Chunk = std::vector<Segment>;

bool can_share_call(const Update& first, const Update& second) {
  const auto has_maximum = [](const Update& update) { return update.operands[Update::Maximum].bytes > 0; };
  return first.dtype == second.dtype && first.settings == second.settings && has_maximum(first) == has_maximum(second);
}

std::vector<Chunk> cut_into_chunks(std::span<const Update> updates, std::int64_t chunk_bytes) {
  std::vector<Chunk> chunks;
  std::int64_t room = 0;
  for (const Update& update : updates) {
    const std::int64_t bytes = update.operands[Update::Parameter].bytes;
    for (std::int64_t offset = 0; offset < bytes;) {
      if (room == 0 || !can_share_call(*chunks.back().back().update, update)) {
        chunks.emplace_back();
        room = chunk_bytes;
      }
      const std::int64_t taken = std::min(bytes - offset, room);
      chunks.back().push_back({&update, offset, taken});
      offset += taken;
      room -= static_cast<std::int64_t>(comm::round_up(taken, kCutBytes));
    }
  }
  return chunks;
}

void copy_bytes(std::byte* to, const std::byte* from, std::int64_t bytes) {
  constexpr std::int64_t kGrain = 32 << 10;
  at::parallel_for(0, bytes, kGrain, [&](std::int64_t first, std::int64_t end) {
    std::memcpy(to + first, from + first, static_cast<std::size_t>(end - first));
  });
}

class Updater {
 public:
  Updater(const Record& record, const Files& files) : record_(record), files_(files) {}

  void exchange_with_undo(const Chunk& chunk, bool back) const {
    std::byte* kept = record_.at(record_.contents().undo.offset);
    for (const Segment& segment : chunk) {
      for (std::size_t operand = 0; operand < kChangedOperands; ++operand) {
        if (segment.update->operands.at(operand).bytes == 0) continue;
        std::byte* live = address(segment, operand);
        back ? copy_bytes(live, kept, segment.bytes) : copy_bytes(kept, live, segment.bytes);
        kept += segment.bytes;
      }
    }
  }

  void compute(const Chunk& chunk) const {
    fsdp::FusedBatch batch{chunk.front().update->settings};
    const std::array lists{&batch.parameters, &batch.averages, &batch.squares, &batch.maxima, &batch.gradients};
    for (const Segment& segment : chunk) {
      const c10::ScalarType dtype = segment.update->dtype;
      const auto count = segment.bytes / static_cast<std::int64_t>(c10::elementSize(dtype));
      for (std::size_t operand = 0; operand < lists.size(); ++operand) {
        if (segment.update->operands.at(operand).bytes == 0) continue;
        lists.at(operand)->push_back(at::from_blob(address(segment, operand), {count}, dtype));
      }
    }
    fsdp::step_batch(batch);
  }

 private:
  std::byte* address(const Segment& segment, std::size_t operand) const {
    return bytes_at(segment.update->operands.at(operand), record_, files_).data() + segment.offset;
  }

  const Record& record_;
  const Files& files_;
};

}  // namespace

std::int64_t choose_chunk_bytes() {
  constexpr std::int64_t kForEachThread = 128 << 10;
  return kForEachThread * at::get_num_threads();
}

void finish_update(const Record& record, const Files& files) {
  Record::Header& header = record.header();
  if (header.settled) return;
  const std::vector<Chunk> chunks = cut_into_chunks(record.updates(), record.contents().chunk_bytes);
  const Updater updater(record, files);
  for (std::int64_t index = header.progress / 2; index < std::ssize(chunks); ++index) {
    updater.exchange_with_undo(chunks[index], /*back=*/header.progress % 2 == 1);
    header.progress = 2 * index + 1;
    updater.compute(chunks[index]);
    header.progress = 2 * index + 2;
  }
  for (Location& location : record.locations()) {
    if (location.inode != 0) location.digest = digest_of(bytes_at(location, record, files));
  }
  header.settled = true;
}

bool is_intact(const Record& record, const Files& files) {
  const auto is_there = [&](const Location& location) { return location.inode == 0 || files.contains(location.inode); };
  const auto is_same = [&](const Location& location) {
    return is_there(location) &&
           (location.inode == 0 || digest_of(bytes_at(location, record, files)) == location.digest);
  };
  if (record.header().settled) return std::ranges::all_of(record.locations(), is_same);
  const auto has_gradient = [&](const Update& update) { return is_same(update.operands[Update::Gradient]); };
  return std::ranges::all_of(record.locations(), is_there) && std::ranges::all_of(record.updates(), has_gradient);
}

}  // namespace shoal::survival
