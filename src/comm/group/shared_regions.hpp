#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>

#include "comm/hash.hpp"
#include "comm/kernels/extents.hpp"
#include "comm/os/memory.hpp"

namespace shoal::comm {

/// The regions that a group's ranks have mapped together. Any thread may use it.
class SharedRegions {
 public:
  /// `call` is the number of the collective that made the region.
  void add(std::uint64_t call, const std::shared_ptr<Mapping>& region) {
    const std::lock_guard lock(mutex_);
    std::erase_if(regions_, [](const auto& entry) { return entry.second.mapping.expired(); });
    regions_[region->data()] = {call, region->bytes(), region};
  }

  /// A digest of where the extents lie, which is the same on ranks that mean the same memory. Throws
  /// std::invalid_argument if one lies in no region.
  std::uint64_t digest_of(ExtentList extents) {
    const std::lock_guard lock(mutex_);
    Hash hash;
    for (const Extent& extent : extents) {
      const auto found = regions_.lower_bound(extent.data);
      if (found == regions_.end() || found->second.mapping.expired() ||
          static_cast<std::size_t>(extent.data - found->first) + extent.bytes > found->second.bytes)
        throw std::invalid_argument("a shared all-gather needs memory from this group's allocate_shared");
      hash.add(found->second.call).add(extent.data - found->first).add(extent.bytes);
    }
    return hash.value();
  }

 private:
  struct Region {
    std::uint64_t call = 0;
    std::size_t bytes = 0;
    std::weak_ptr<Mapping> mapping;
  };

  std::mutex mutex_;
  std::map<const std::byte*, Region, std::greater<>> regions_;
};

}  // namespace shoal::comm
