#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>

#include "comm/os/memory.hpp"

namespace shoal::survival {

/// Hands out memory in files. When a block is dropped, its pages go back to the system, and its place serves the next
/// block of that size.
class Pages {
 public:
  /// Scratch holds nothing that a program reads after a fault, so what no record names may be emptied.
  explicit Pages(bool is_scratch = false);

  static bool is_scratch(const comm::Mapping& file);
  /// Of a file's first block. The page before it says what the file is.
  static std::int64_t first_offset() { return static_cast<std::int64_t>(comm::page_bytes()); }

  /// Throws std::system_error if no file can be made. A sparse block gets its pages as they are touched.
  std::shared_ptr<std::byte> allocate(std::size_t bytes, bool is_sparse = false);
  /// From now on a dropped block keeps its contents, since a later generation may have taken it over.
  void keep_contents();

 private:
  struct FreeList;

  bool is_scratch_;
  std::shared_ptr<comm::Mapping> file_;
  std::size_t used_ = 0;
  std::shared_ptr<FreeList> free_list_;
};

/// For blocks that most turns need again. One that is dropped keeps its pages until drop_idle().
class Scratch {
 public:
  explicit Scratch(bool is_sparse) : is_sparse_(is_sparse) {}

  /// It must be dropped before this object is.
  std::shared_ptr<std::byte> take(std::size_t bytes);
  void drop_idle() { idle_.clear(); }

 private:
  bool is_sparse_;
  Pages pages_{/*is_scratch=*/true};
  std::multimap<std::size_t, std::shared_ptr<std::byte>> idle_;
};

/// Returns the pages that lie wholly in `bytes`, of a memory file, to the system.
void give_back(std::span<std::byte> bytes);

}  // namespace shoal::survival
