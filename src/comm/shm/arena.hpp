#pragma once

#include <atomic>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>

#include "comm/os/memory.hpp"

namespace shoal::comm {

/// One rank's allocator of memory that its peers can read in place.
///
/// It is a single sparse file as large as the machine's memory, made on first use. A peer maps it once, and can then
/// reach every allocation by its offset.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  /// An arena that is not `shareable`, or that cannot get its file or is full, hands out private memory.
  explicit Arena(bool shareable) : shareable_(shareable) {}

  std::shared_ptr<std::byte> allocate(std::size_t bytes);

  bool contains(const std::byte* data, std::size_t bytes) const {
    if (!open_.load(std::memory_order_acquire)) return false;
    return data >= base() && data + bytes <= base() + mapping_->bytes();
  }
  /// Valid once `contains` has returned true.
  const std::byte* base() const { return mapping_->data(); }
  const Descriptor& file() const { return file_; }

 private:
  std::byte* carve(std::size_t bytes);
  void release(std::size_t offset, std::size_t bytes);

  Birthplace birthplace_;
  std::mutex mutex_;
  bool shareable_;
  std::atomic<bool> open_{false};
  Descriptor file_;
  std::shared_ptr<Mapping> mapping_;
  std::map<std::size_t, std::size_t> holes_;  // Offset to size. No two touch.
};

}  // namespace shoal::comm
