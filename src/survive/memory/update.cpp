#include "survive/memory/update.hpp"

#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <cstring>
#include <mutex>

#include "survive/memory/quick_digest.hpp"

namespace shoal::survival {
namespace {

/// The kernel takes the last elements of a tensor one by one, which rounds differently. Cuts at multiples of this leave
/// it the same last elements.
constexpr std::int64_t kCutBytes = kDigestBlockBytes;

struct Segment {
  std::size_t update = 0;
  std::int64_t offset = 0;
  std::int64_t bytes = 0;
  /// Among the old values of its chunk.
  std::int64_t undo_offset = 0;
};

using Chunk = std::vector<Segment>;

std::vector<Chunk> cut_into_chunks(const Record& record, std::size_t first) {
  const std::span<const Update> updates = record.updates();
  const std::int64_t chunk_bytes = record.contents().chunk_bytes;
  std::vector<Chunk> chunks;
  std::int64_t used = chunk_bytes;
  for (std::size_t update = first; update < updates.size(); ++update) {
    if (updates[update].is_first) used = chunk_bytes;
    const std::int64_t bytes = updates[update].gradient.live.bytes;
    for (std::int64_t offset = 0; offset < bytes;) {
      if (used == chunk_bytes) chunks.emplace_back(), used = 0;
      const std::int64_t taken = std::min(bytes - offset, chunk_bytes - used);
      chunks.back().push_back({update, offset, taken, used});
      offset += taken;
      used += static_cast<std::int64_t>(comm::round_up(taken, kCutBytes));
    }
  }
  return chunks;
}

/// Update::codes has the codes, then for each cut where the escapes of a tile that begins there lie, then the escapes.
struct CodeLayout {
  CodeLayout(std::int64_t bytes, c10::ScalarType dtype)
      : starts(static_cast<std::int64_t>(comm::round_up(bytes / c10::elementSize(dtype), sizeof(std::int64_t)))),
        escapes(starts + (bytes / kCutBytes + 1) * static_cast<std::int64_t>(sizeof(std::int64_t))) {}

  std::int64_t starts;
  std::int64_t escapes;
};

/// A part of a segment, which one thread takes.
struct PlacedTile : Tile {
  std::size_t update = 0;
  std::int64_t offset = 0;
  std::size_t bytes = 0;
  std::byte* block = nullptr;
  std::int64_t* escapes_start = nullptr;
};

class Updater {
 public:
  Updater(const Record& record, const Files& files) : record_(record), files_(files) {}

  PlacedTile place(const Segment& segment, std::int64_t from, std::int64_t most) const {
    const Update& update = record_.updates()[segment.update];
    const auto width = static_cast<std::int64_t>(c10::elementSize(update.dtype));
    const std::int64_t offset = segment.offset + from;
    const std::int64_t bytes = std::min(most, segment.bytes - from);
    PlacedTile tile{{update.dtype, update.settings, bytes / width}, segment.update, offset};
    tile.bytes = static_cast<std::size_t>(bytes);
    const Record::Contents& contents = record_.contents();
    tile.stride = contents.chunk_bytes;
    std::byte* undo = record_.at(contents.undo.offset) + segment.undo_offset + from;
    for (std::size_t operand = 0; operand < kChangedOperands; ++operand, undo += contents.chunk_bytes) {
      tile.before.at(operand) = undo;
      tile.after.at(operand) = start_of(record_.regions()[update.regions.at(operand)].home()) + offset;
    }
    tile.gradient = start_of(update.gradient.home()) + offset;
    tile.block = start_of(update.codes);
    tile.codes = reinterpret_cast<std::uint8_t*>(tile.block) + offset / width;
    const CodeLayout layout(update.gradient.live.bytes, update.dtype);
    tile.escapes_start = reinterpret_cast<std::int64_t*>(tile.block + layout.starts) + offset / kCutBytes;
    return tile;
  }

  std::vector<PlacedTile> tiles_of(const Chunk& chunk) const {
    std::vector<PlacedTile> tiles;
    for (const Segment& segment : chunk) {
      for (std::int64_t from = 0; from < segment.bytes; from += kTileBytes)
        tiles.push_back(place(segment, from, kTileBytes));
    }
    return tiles;
  }

  void compute(const Chunk& chunk) const {
    fsdp::FusedBatch batch{record_.updates()[chunk.front().update].settings};
    for (const Segment& segment : chunk) {
      const PlacedTile whole = place(segment, 0, segment.bytes);
      const auto over = [&](const std::byte* data) {
        return at::from_blob(const_cast<std::byte*>(data), {whole.count}, whole.dtype);
      };
      batch.parameters.push_back(over(whole.after[0]));
      batch.averages.push_back(over(whole.after[1]));
      batch.squares.push_back(over(whole.after[2]));
      batch.gradients.push_back(over(whole.gradient));
    }
    fsdp::step_batch(batch);
  }

 private:
  std::byte* start_of(const Location& location) const { return bytes_at(location, record_, files_).data(); }

  const Record& record_;
  const Files& files_;
};

template <class Visit>
void in_parallel(const std::vector<PlacedTile>& tiles, Visit visit) {
  at::parallel_for(0, std::ssize(tiles), 2, [&](std::int64_t first, std::int64_t end) {
    std::for_each(tiles.begin() + first, tiles.begin() + end, visit);
  });
}

bool has_all_files(const Record& record, const Files& files) {
  const auto is_there = [&](const Location& location) { return location.inode == 0 || files.contains(location.inode); };
  return std::ranges::all_of(record.regions(), is_there, &MemoryRegion::home) &&
         std::ranges::all_of(record.updates(), [&](const Update& update) {
           return is_there(update.gradient.home()) && is_there(update.codes);
         });
}

}  // namespace

std::int64_t choose_chunk_bytes() {
  constexpr std::int64_t kForEachThread = 128 << 10;
  return kForEachThread * at::get_num_threads();
}

std::int64_t room_for_codes(std::int64_t bytes, c10::ScalarType dtype) {
  return CodeLayout(bytes, dtype).escapes + static_cast<std::int64_t>(kChangedOperands) * bytes;
}

std::vector<UpdateResult> make_updates(const Record& record, const Files& files, std::size_t first) {
  std::vector<UpdateResult> results;
  for (const Update& update : record.updates().subspan(first))
    results.push_back({.code_bytes = CodeLayout(update.gradient.live.bytes, update.dtype).escapes});
  std::mutex mutex;
  const auto digest = [](const PlacedTile& tile, std::size_t operand, std::byte* copy) {
    return digest_part({copy != nullptr ? copy : tile.after.at(operand), tile.bytes}, tile.offset);
  };
  const Updater updater(record, files);
  for (const Chunk& chunk : cut_into_chunks(record, first)) {
    const std::vector<PlacedTile> tiles = updater.tiles_of(chunk);
    in_parallel(tiles, [&](const PlacedTile& tile) {
      for (std::size_t operand = 0; operand < kChangedOperands; ++operand) {
        std::memcpy(tile.before.at(operand), tile.after.at(operand), tile.bytes);
        const std::uint64_t part = digest(tile, operand, tile.before.at(operand));
        const std::lock_guard lock(mutex);
        results[tile.update - first].before.at(operand) += part;
      }
    });
    ++record.header().progress;
    updater.compute(chunk);
    in_parallel(tiles, [&](const PlacedTile& tile) {
      std::array<std::byte, kChangedOperands * kTileBytes> escapes;  // NOLINT(cppcoreguidelines-pro-type-member-init)
      const std::int64_t escaped = encode_step(tile, escapes.data());
      const std::array parts{digest(tile, 0, nullptr), digest(tile, 1, nullptr), digest(tile, 2, nullptr)};
      {
        const std::lock_guard lock(mutex);
        UpdateResult& result = results[tile.update - first];
        for (std::size_t operand = 0; operand < kChangedOperands; ++operand)
          result.after.at(operand) += parts.at(operand);
        *tile.escapes_start = std::exchange(result.code_bytes, result.code_bytes + escaped);
      }
      std::memcpy(tile.block + *tile.escapes_start, escapes.data(), escaped);
    });
    ++record.header().progress;
  }
  return results;
}

bool take_back(const Record& record, const Files& files) {
  if (!has_all_files(record, files)) return false;
  Record::Header& header = record.header();
  const std::vector<Chunk> chunks = cut_into_chunks(record, 0);
  const Updater updater(record, files);
  while (header.progress > 0) {
    const std::vector<PlacedTile> tiles = updater.tiles_of(chunks.at((header.progress - 1) / 2));
    if (header.progress % 2 == 0) {
      in_parallel(tiles, [](const PlacedTile& tile) { decode_step(tile, tile.block + *tile.escapes_start); });
      --header.progress;
    }
    in_parallel(tiles, [](const PlacedTile& tile) {
      for (std::size_t operand = 0; operand < kChangedOperands; ++operand)
        std::memcpy(tile.after.at(operand), tile.before.at(operand), tile.bytes);
    });
    --header.progress;
  }
  header.update_count = 0;
  return true;
}

bool rewind(const Record& record, const Files& files) {
  return take_back(record, files) && std::ranges::all_of(record.regions(), [&](const MemoryRegion& region) {
           return digest_of(bytes_at(region.home(), record, files)) == region.digest;
         });
}

}  // namespace shoal::survival
