#include "comm/transport/libfabric/buffers.hpp"

#include <cstdlib>
#include <new>
#include <system_error>

namespace shoal::comm {

BufferPool::Buffer& BufferPool::take(std::size_t bytes) {
  const bool large = bytes > kSmallBytes;
  if (std::vector<Buffer*>& free = free_[large ? 1 : 0]; !free.empty()) {
    Buffer* buffer = free.back();
    free.pop_back();
    return *buffer;
  }
  const std::size_t size = large ? Device::kLongestMessage : kSmallBytes;
  Buffer buffer{{static_cast<std::byte*>(std::aligned_alloc(kSmallBytes, size)), std::free}, size};
  if (!buffer.memory) throw std::bad_alloc();
  buffer.registration = device_.register_memory(buffer.memory.get(), size);
  return *all_.emplace_back(std::make_unique<Buffer>(std::move(buffer)));
}

void RegistrationCache::add(const std::shared_ptr<std::byte>& block, std::size_t bytes) {
  // Entries that begin inside the block are of blocks that have been freed, and would hide this one.
  entries_.erase(entries_.upper_bound(block.get() + bytes), entries_.upper_bound(block.get()));
  entries_[block.get()] = {block, bytes};
}

std::optional<RegistrationCache::Pinned> RegistrationCache::borrow(const std::byte* data, std::size_t bytes) {
  const auto found = entries_.lower_bound(data);
  if (found == entries_.end()) return std::nullopt;
  Entry& entry = found->second;
  std::shared_ptr<std::byte> block = entry.block.lock();
  if (!block || static_cast<std::size_t>(data - block.get()) + bytes > entry.bytes) return std::nullopt;
  try {
    if (!entry.registration) entry.registration = device_.register_memory(block.get(), entry.bytes);
  } catch (const std::system_error&) {
    entries_.erase(found);  // Its bytes are copied instead.
    return std::nullopt;
  }
  return Pinned{std::move(block), entry.registration.get()};
}

void RegistrationCache::sweep() {
  std::erase_if(entries_, [](const auto& entry) { return entry.second.block.expired(); });
}

}  // namespace shoal::comm
