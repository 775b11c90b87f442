#include "comm/shm/arena.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <limits>
#include <new>
#include <system_error>

namespace shoal::comm {
namespace {

constexpr std::size_t kArenaAlignment = 128;
// Allocation takes the front of the lowest hole that fits, so each hole keeps its first pages for reuse. Faulting
// shared pages in again costs several times as much as copying them.
constexpr std::size_t kKeptPerHole = std::size_t{256} << 20;

}  // namespace

std::shared_ptr<std::byte> Arena::allocate(std::size_t bytes) {
  if (bytes > std::numeric_limits<std::size_t>::max() / 2) throw std::bad_alloc();
  bytes = round_up(std::max<std::size_t>(bytes, 1), kArenaAlignment);
  if (std::byte* data = birthplace_.is_this_process() ? carve(bytes) : nullptr) {
    return {data, [arena = shared_from_this(), bytes](const std::byte* block) {
              arena->release(block - arena->base(), bytes);
            }};
  }
  return {static_cast<std::byte*>(operator new (bytes, std::align_val_t{kArenaAlignment})),
          [](std::byte* block) { operator delete (block, std::align_val_t{kArenaAlignment}); }};
}

std::byte* Arena::carve(std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (shareable_ && !mapping_) {
    try {
      file_ = make_memory_file("shoal-arena", physical_memory_bytes());
      mapping_ = Mapping::of(file_);
      holes_[0] = mapping_->bytes();
      open_.store(true, std::memory_order_release);
    } catch (const std::system_error&) {
      shareable_ = false;
    }
  }
  const auto hole = std::ranges::find_if(holes_, [&](const auto& entry) { return entry.second >= bytes; });
  if (hole == holes_.end()) return nullptr;
  const auto [offset, size] = *hole;
  holes_.erase(hole);
  if (size > bytes) holes_[offset + bytes] = size - bytes;
  return mapping_->data() + offset;
}

void Arena::release(std::size_t offset, std::size_t bytes) {
  // A forked child shares these pages with its parent, which still uses them.
  if (!birthplace_.is_this_process()) return;
  const std::lock_guard lock(mutex_);
  auto hole = holes_.emplace(offset, bytes).first;
  std::size_t resident_end = offset + bytes;
  if (const auto next = std::next(hole); next != holes_.end() && next->first == offset + bytes) {
    resident_end += std::min(next->second, kKeptPerHole + page_bytes());
    hole->second += next->second;
    holes_.erase(next);
  }
  if (hole != holes_.begin() && std::prev(hole)->first + std::prev(hole)->second == offset) {
    std::prev(hole)->second += hole->second;
    hole = std::prev(holes_.erase(hole));
  }
  const std::size_t first = round_up(std::max(hole->first + kKeptPerHole, offset), page_bytes());
  const std::size_t last = resident_end / page_bytes() * page_bytes();
  if (first < last) madvise(mapping_->data() + first, last - first, MADV_REMOVE);
}

}  // namespace shoal::comm
