#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "fsdp/runtime/streams.hpp"
#include "shoal/backend/group.hpp"
#include "shoal/fsdp/statistics.hpp"

namespace shoal::fsdp {

struct Buffer {
  at::Tensor bytes;
  /// The backend that allocated it, or null for the device's allocator.
  const c10d::Backend* source = nullptr;
  Marker last_use;
  /// The stream that it was allocated on.
  std::optional<c10::Stream> home;
};

/// Buffers that units take turns with. There are only as many as have been in use at once, and they grow to fit, so
/// that steady steps allocate nothing.
///
/// A device's own allocator is a cache already, and memory that idles here would add to the peak. So its buffers go
/// straight back to it, in such a way that their next user comes after their last.
class BufferPool {
 public:
  BufferPool(c10::Device device, const Streams& streams, Counters& counters)
      : device_(device), streams_(streams), counters_(counters) {}
  ~BufferPool();
  BufferPool(const BufferPool&) = delete;
  BufferPool& operator=(const BufferPool&) = delete;

  /// At least `bytes`, ready for use on `role`. It comes from `allocator` if that is given and can serve the device.
  Buffer take(std::int64_t bytes, StreamRole role, const Group* allocator = nullptr);
  /// `role` has been given the last work that uses the buffer. Leaves `buffer` empty, and ignores an empty one.
  void give(Buffer& buffer, StreamRole role);
  /// The same, for a buffer whose `last_use` is marked already.
  void put_back(Buffer& buffer);
  /// Frees all but `count` of the idle buffers.
  void trim(std::size_t count);

 private:
  static void free(Buffer& buffer);
  void free_oldest();

  c10::Device device_;
  const Streams& streams_;
  Counters& counters_;
  /// Oldest first.
  std::vector<Buffer> idle_;
};

}  // namespace shoal::fsdp
