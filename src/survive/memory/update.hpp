#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "survive/memory/record.hpp"

/// Makes a record's updates in place, and takes them back. Both go chunk by chunk, and have a chunk's old values in the
/// record while they write it. So a process may die at any instruction of either.
namespace shoal::survival {

/// What suits this process's threads and a core's cache.
std::int64_t choose_chunk_bytes();
/// The most that Update::codes needs for a parameter of this size. It mostly touches about a byte for each element.
std::int64_t room_for_codes(std::int64_t bytes, c10::ScalarType dtype);

struct UpdateResult {
  /// Of the changed operands, taken while they are in the cache.
  std::array<std::uint64_t, kChangedOperands> before{}, after{};
  std::int64_t code_bytes = 0;
};

/// Makes the record's updates from `first` on. All before it have been made.
std::vector<UpdateResult> make_updates(const Record& record, const Files& files, std::size_t first);

/// Takes all updates back. Returns false if a file is missing.
bool take_back(const Record& record, const Files& files);
/// The same, but returns whether the regions then have the bytes that the record was written with.
bool rewind(const Record& record, const Files& files);

}  // namespace shoal::survival
