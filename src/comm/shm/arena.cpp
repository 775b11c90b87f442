#include "comm/shm/arena.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <limits>
#include <new>
#include <system_error>

namespace shoal::comm {
namespace {

constexpr std::size_t kArenaAlignment = 128;
constexpr std::size_t kFirstSegmentBytes = std::size_t{64} << 20;
// Allocation takes the front of the lowest hole that fits, so each hole keeps its first pages for reuse. Faulting
// shared pages in again costs several times as much as copying them.
constexpr std::size_t kKeptPerHole = std::size_t{256} << 20;

}  // namespace

std::shared_ptr<std::byte> Arena::allocate(std::size_t bytes) {
  if (bytes > std::numeric_limits<std::size_t>::max() / 2) throw std::bad_alloc();
  bytes = round_up(std::max<std::size_t>(bytes, 1), kArenaAlignment);
  if (const auto place = shareable_ && owner_process_.is_this_process() ? carve(bytes) : std::nullopt) {
    return {segments_.at(place->segment).memory->data() + place->offset,
            [arena = shared_from_this(), place = *place, bytes](const std::byte*) { arena->release(place, bytes); }};
  }
  return {static_cast<std::byte*>(operator new (bytes, std::align_val_t{kArenaAlignment})),
          [](std::byte* block) { operator delete (block, std::align_val_t{kArenaAlignment}); }};
}

std::optional<Arena::Place> Arena::locate(const std::byte* data, std::size_t bytes) const {
  for (int segment = segments(); segment-- > 0;) {
    const Mapping& memory = *segments_.at(segment).memory;
    if (data < memory.data() || data + bytes > memory.data() + memory.bytes()) continue;
    return Place{segment, static_cast<std::size_t>(data - memory.data())};
  }
  return std::nullopt;
}

std::optional<Arena::Place> Arena::carve(std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  for (int segment = 0; segment < segments() || grow(bytes); ++segment) {
    auto& holes = segments_.at(segment).holes;
    const auto hole = std::ranges::find_if(holes, [&](const auto& entry) { return entry.second >= bytes; });
    if (hole == holes.end()) continue;
    const auto [offset, size] = *hole;
    holes.erase(hole);
    if (size > bytes) holes[offset + bytes] = size - bytes;
    return Place{segment, offset};
  }
  return std::nullopt;
}

bool Arena::grow(std::size_t bytes) {
  const int count = segments();
  // A sparse file of any size can be made, so an impossible request is left to the ordinary allocator to refuse.
  if (count == std::ssize(segments_) || bytes > physical_memory_bytes()) return false;
  const std::size_t least = count == 0 ? kFirstSegmentBytes : 2 * segments_.at(count - 1).memory->bytes();
  const std::size_t size = std::max(least, round_up(bytes, kFirstSegmentBytes));
  try {
    Descriptor file = make_memory_file("shoal-arena", size);
    std::shared_ptr<Mapping> memory = Mapping::of(file, /*keeps_file=*/true);
    segments_.at(count) = {std::move(file), std::move(memory), {{0, size}}};
  } catch (const std::system_error&) {
    return false;
  }
  count_.store(count + 1, std::memory_order_release);
  return true;
}

void Arena::release(Place place, std::size_t bytes) {
  // A forked child shares these pages with its parent, which still uses them.
  if (!owner_process_.is_this_process()) return;
  const std::lock_guard lock(mutex_);
  const std::size_t offset = place.offset;
  Segment& segment = segments_.at(place.segment);
  auto& holes = segment.holes;
  auto hole = holes.emplace(offset, bytes).first;
  std::size_t resident_end = offset + bytes;
  if (const auto next = std::next(hole); next != holes.end() && next->first == offset + bytes) {
    resident_end += std::min(next->second, kKeptPerHole + page_bytes());
    hole->second += next->second;
    holes.erase(next);
  }
  if (hole != holes.begin() && std::prev(hole)->first + std::prev(hole)->second == offset) {
    std::prev(hole)->second += hole->second;
    hole = std::prev(holes.erase(hole));
  }
  const std::size_t first = round_up(std::max(hole->first + kKeptPerHole, offset), page_bytes());
  const std::size_t last = resident_end / page_bytes() * page_bytes();
  if (first < last) madvise(segment.memory->data() + first, last - first, MADV_REMOVE);
}

}  // namespace shoal::comm
