#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "comm/os/memory.hpp"

namespace shoal::comm {

/// One rank's allocator of memory that its peers can read in place.
///
/// It grows by *segments*, which are sparse files, each at least twice as large as the last. A peer maps each once, and
/// can then reach every allocation in it by its offset.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  /// An arena that is not `shareable`, or that cannot grow, hands out private memory.
  explicit Arena(bool shareable) : shareable_(shareable) {}

  std::shared_ptr<std::byte> allocate(std::size_t bytes);

  struct Place {
    int segment;
    std::size_t offset;
  };
  std::optional<Place> locate(const std::byte* data, std::size_t bytes) const;

  /// Segments never change or go away, so any thread may use those that it has counted.
  int segments() const { return count_.load(std::memory_order_acquire); }
  const Descriptor& file(int segment) const { return segments_.at(segment).file; }

 private:
  struct Segment {
    Descriptor file;
    std::shared_ptr<Mapping> memory;
    std::map<std::size_t, std::size_t> holes;  // Offset to size. No two touch.
  };

  std::optional<Place> carve(std::size_t bytes);
  bool grow(std::size_t bytes);
  void release(Place place, std::size_t bytes);

  OwnerProcess owner_process_;
  bool shareable_;
  std::mutex mutex_;
  std::array<Segment, 24> segments_;
  std::atomic<int> count_{0};
};

}  // namespace shoal::comm
