#pragma once

#include <cstddef>
#include <memory>

#include "comm/os/memory.hpp"

namespace shoal::survival {

/// Hands out memory in files. When a block is dropped, its pages go back to the system, and its place serves the next
/// block of that size.
class Pages {
 public:
  Pages();

  /// Throws std::system_error if no file can be made.
  std::shared_ptr<std::byte> allocate(std::size_t bytes);
  /// From now on a dropped block keeps its contents, since a later generation may have taken it over.
  void keep_contents();

 private:
  struct FreeList;

  std::shared_ptr<comm::Mapping> file_;
  std::size_t used_ = 0;
  std::shared_ptr<FreeList> free_list_;
};

}  // namespace shoal::survival
