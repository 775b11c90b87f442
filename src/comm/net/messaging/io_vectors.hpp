#pragma once

#include <sys/uio.h>

#include <array>
#include <cstddef>
#include <span>

#include "comm/kernels/extents.hpp"

namespace shoal::comm {

/// The memory of one read or write. What does not fit is left for the next.
class IoVectors {
 public:
  void add(void* data, std::size_t bytes) {
    if (bytes > 0) items_[count_++] = {data, bytes};
    bytes_ += bytes;
  }

  void add(Cursor cursor, std::size_t bytes) {
    while (bytes > 0 && count_ < items_.size()) {
      const Extent extent = cursor.take(bytes);
      add(extent.data, extent.bytes);
      bytes -= extent.bytes;
    }
  }

  std::span<const iovec> all() const { return {items_.data(), count_}; }
  std::size_t bytes() const { return bytes_; }

 private:
  std::array<iovec, 64> items_;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  std::size_t count_ = 0;
  std::size_t bytes_ = 0;
};

}  // namespace shoal::comm
