#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "fsdp/runtime/collectives.hpp"

namespace shoal::fsdp {

/// Working memory that all ranks of a group on one host map. It only grows. Its users order their accesses with
/// collectives on that group.
class SharedScratch {
 public:
  /// At least `bytes` bytes. It is a collective when the memory must grow, so all ranks ask for the same sizes.
  at::Tensor take(const Group& group, std::int64_t bytes, std::string label, Collectives& collectives) {
    const auto is_its = [&](const Entry& entry) { return entry.group.backend() == group.backend(); };
    auto entry = std::ranges::find_if(entries_, is_its);
    if (entry == entries_.end()) entry = entries_.insert(entry, {group, {}});
    if (entry->bytes.defined() && entry->bytes.numel() >= bytes) return entry->bytes;
    // Pages that nobody touches cost nothing.
    const auto size = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(bytes)));
    collectives.start(group, std::move(label), [&] {
      entry->bytes = fast_paths(group)->allocate_shared(size);
      return Work();
    });
    return entry->bytes;
  }

 private:
  struct Entry {
    Group group;
    at::Tensor bytes;
  };

  std::vector<Entry> entries_;
};

}  // namespace shoal::fsdp
