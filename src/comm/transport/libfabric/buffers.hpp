#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "comm/transport/libfabric/device.hpp"

/// The two kinds of memory that a device may touch. Neither class has a lock.
namespace shoal::comm {

/// Registered buffers of two sizes, which are made on first need and then reused.
class BufferPool {
 public:
  static constexpr std::size_t kSmallBytes = 4096;

  struct Buffer {
    std::unique_ptr<std::byte, void (*)(void*)> memory;
    std::size_t bytes;
    std::unique_ptr<Registration> registration;
  };

  explicit BufferPool(Device& device) : device_(device) {}

  /// Of at least `bytes`, up to Device::kLongestMessage. Throws if the device registers no more.
  Buffer& take(std::size_t bytes);
  void give_back(Buffer& buffer) { free_[buffer.bytes > kSmallBytes ? 1 : 0].push_back(&buffer); }

 private:
  Device& device_;
  std::vector<std::unique_ptr<Buffer>> all_;
  std::array<std::vector<Buffer*>, 2> free_;
};

/// Registrations of the blocks that the library has allocated, each made when the block is first sent from.
///
/// A registration names pages, not addresses, so one that outlived its block would send what used to be there. An
/// entry therefore belongs to one block, and is never used once that block's owners are gone. Other memory can be
/// unmapped with no notice, and is not registered at all.
class RegistrationCache {
 public:
  explicit RegistrationCache(Device& device) : device_(device) {}

  void add(const std::shared_ptr<std::byte>& block, std::size_t bytes);

  /// Keeps the block from being freed.
  struct Pinned {
    std::shared_ptr<std::byte> block;
    const Registration* registration = nullptr;
  };
  /// Nothing unless the bytes lie in one block that can be registered.
  std::optional<Pinned> borrow(const std::byte* data, std::size_t bytes);

  /// Releases the pages of the blocks that have been freed.
  void sweep();

 private:
  struct Entry {
    std::weak_ptr<std::byte> block;
    std::size_t bytes = 0;
    std::unique_ptr<Registration> registration;
  };

  Device& device_;
  std::map<const std::byte*, Entry, std::greater<>> entries_;
};

}  // namespace shoal::comm
