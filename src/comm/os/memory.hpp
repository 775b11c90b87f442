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
  static std::shared_ptr<Mapping> of(const Descriptor& file);
  Mapping(std::byte* data, std::size_t bytes) : data_(data), bytes_(bytes) {}
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  std::byte* data() const { return data_; }
  std::size_t bytes() const { return bytes_; }

 private:
  std::byte* data_;
  std::size_t bytes_;
};

inline std::size_t round_up(std::size_t value, std::size_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

std::size_t page_bytes();
std::size_t physical_memory_bytes();

}  // namespace shoal::comm
