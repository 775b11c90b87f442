#include "fsdp/runtime/buffer_pool.hpp"

#include <ATen/ops/empty.h>

#include <exception>
#include <utility>

namespace shoal::fsdp {

BufferPool::~BufferPool() {
  try {
    trim(0);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): at exit the device's runtime may be gone.
  }
}

Buffer BufferPool::take(std::int64_t bytes, StreamRole role, const Group* allocator) {
  c10d::Backend* source = allocator != nullptr ? allocator->backend().get() : nullptr;
  if (source != nullptr && !source->supportsTensorAlloc(device_.index())) source = nullptr;

  auto best = idle_.end();
  for (auto buffer = idle_.begin(); buffer != idle_.end(); ++buffer) {
    if (buffer->source != source || buffer->bytes.numel() < bytes) continue;
    if (best == idle_.end() || buffer->bytes.numel() < best->bytes.numel()) best = buffer;
  }
  if (best != idle_.end()) {
    Buffer buffer = std::move(*best);
    idle_.erase(best);
    streams_.wait(role, buffer.last_use);  // order: the previous user is done before the buffer is overwritten
    return buffer;
  }

  if (!idle_.empty()) free_oldest();
  ++counters_.buffers_allocated;
  counters_.bytes_allocated += bytes;
  // The allocator orders a recycled block only for the stream that asks for it.
  const auto stream = streams_.on(role);
  const auto options = at::TensorOptions(device_).dtype(c10::kByte);
  return {.bytes = source != nullptr ? source->allocateTensor(bytes, options) : at::empty({bytes}, options),
          .source = source,
          .home = stream.current_stream()};
}

void BufferPool::give(Buffer& buffer, StreamRole role) {
  if (!buffer.bytes.defined()) return;
  buffer.last_use = streams_.mark(role);
  put_back(buffer);
}

void BufferPool::put_back(Buffer& buffer) {
  if (streams_.exist() && buffer.source == nullptr) free(buffer);
  if (buffer.bytes.defined()) idle_.push_back(std::exchange(buffer, {}));
}

void BufferPool::trim(std::size_t count) {
  while (idle_.size() > count) free_oldest();
}

void BufferPool::free(Buffer& buffer) {
  if (buffer.last_use && buffer.home) {
    buffer.last_use->block(*buffer.home);  // order: no stream uses a buffer that the allocator hands out again
  }
  buffer = {};
}

void BufferPool::free_oldest() {
  free(idle_.front());
  idle_.erase(idle_.begin());
}

}  // namespace shoal::fsdp
