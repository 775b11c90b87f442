#pragma once

#include <atomic>
#include <cstddef>
#include <memory>

#include "comm/os/memory.hpp"

namespace shoal::survival {

/// Hands out memory in files, one block after another. A block's pages go back to the system when it is dropped.
class Pages {
 public:
  /// Throws std::system_error if no file can be made.
  std::shared_ptr<std::byte> allocate(std::size_t bytes);
  /// From now on a dropped block keeps its contents, since a later generation may have taken it over.
  void bequeath() { *is_bequeathed_ = true; }

 private:
  std::shared_ptr<comm::Mapping> file_;
  std::size_t used_ = 0;
  std::shared_ptr<std::atomic<bool>> is_bequeathed_ = std::make_shared<std::atomic<bool>>(false);
};

}  // namespace shoal::survival
