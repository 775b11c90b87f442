#include "survive/memory/leftovers.hpp"

#include <fcntl.h>

#include <algorithm>
#include <vector>

#include "survive/memory/pages.hpp"
#include "survive/memory/update.hpp"

namespace shoal::survival {
namespace {

/// It ends with the process, and does not extend to others that were handed the same descriptor.
bool try_lock(const comm::Descriptor& file, short kind) {
  const flock whole{.l_type = kind, .l_whence = SEEK_SET};
  return fcntl(file.get(), F_SETLK, &whole) == 0;
}

/// Taking its updates back would spoil the later one, which may be whole on all ranks.
bool has_successor(const Record& record, const std::vector<Record>& all) {
  return std::ranges::any_of(all, [&own = record.contents()](const Record& other) {
    const Record::Contents& its = other.contents();
    return other.header().state == RecordState::Written && its.generation == own.generation && its.rank == own.rank &&
           its.serial > own.serial;
  });
}

}  // namespace

void free_leftovers(const std::map<std::uint64_t, comm::Descriptor>& held, int rank) {
  Files files;
  std::vector<Record> records;
  for (const auto& [inode, file] : held) {
    const std::optional<Record> record = Record::open(files[inode] = comm::Mapping::of(file, /*keeps_file=*/true));
    if (record && record->header().state != RecordState::Empty) records.push_back(*record);
  }
  std::ranges::stable_partition(records, [&](const Record& record) { return record.contents().rank == rank; });
  // By file and offset, where each needed range ends.
  std::map<std::uint64_t, std::map<std::int64_t, std::int64_t>> needed;
  const auto need = [&](const Location& place) { needed[place.inode][place.offset] = place.offset + place.bytes; };
  for (const Record& record : records) {
    // The holder will do the rest. If it freezes, the group that it does not join names it.
    if (!try_lock(record.file()->file(), F_WRLCK)) return;
    if (!has_successor(record, records)) take_back(record, files);
    for (const MemoryRegion& region : record.regions()) need(region.home());
    for (const Update& update : record.updates()) need(update.gradient.home()), need(update.codes);
    try_lock(record.file()->file(), F_UNLCK);
  }
  for (const auto& [inode, file] : files) {
    // Ranks that empty one file together only wait for each other. The lock ends as the file is closed.
    if (!Pages::is_scratch(*file) || !try_lock(file->file(), F_WRLCK)) continue;
    const std::span whole(file->data(), file->bytes());
    std::int64_t start = Pages::first_offset();
    for (const auto& [first, end] : needed[inode]) {
      if (first > start) give_back(whole.subspan(start, first - start));
      start = std::max(start, end);
    }
    give_back(whole.subspan(start));
  }
}

}  // namespace shoal::survival
