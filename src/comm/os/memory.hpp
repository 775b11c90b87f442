#pragma once

#include <cstddef>
#include <memory>

#include "comm/os/process.hpp"

namespace shoal::comm {

/// Makes a zero-filled memory file that only its owner can open. It has no name, so it ends with its last user.
Descriptor make_memory_file(const char* purpose, std::size_t bytes);

/// A whole memory file, mapped for reading and writing.
class Mapping {
 public:
  /// A process maps each file once, so ranks that are threads share addresses and ThreadSanitizer sees their accesses.
  /// With `keeps_file`, the file stays open if there is room, so that it can be handed on later.
  static std::shared_ptr<Mapping> of(const Descriptor& file, bool keeps_file = false);
  /// The mapping that has these bytes and has kept its file, if there is one.
  static std::shared_ptr<Mapping> holding(const void* data, std::size_t bytes);
  Mapping(std::byte* data, std::size_t bytes) : data_(data), bytes_(bytes) {}
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  std::byte* data() const { return data_; }
  std::size_t bytes() const { return bytes_; }
  const Descriptor& file() const { return file_; }

 private:
  std::byte* data_;
  std::size_t bytes_;
  Descriptor file_;
};

inline std::size_t round_up(std::size_t value, std::size_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

/// Maps the pages in one call where the kernel can, which is several times faster than a fault for each.
void make_present(const void* data, std::size_t bytes, bool for_writing);

std::size_t page_bytes();
std::size_t physical_memory_bytes();

}  // namespace shoal::comm
