#include "survive/memory/pages.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <utility>

namespace shoal::survival {

std::shared_ptr<std::byte> Pages::allocate(std::size_t bytes) {
  // Pages that are never touched cost nothing.
  constexpr std::size_t kFileBytes = std::size_t{1} << 30;
  bytes = comm::round_up(bytes, comm::page_bytes());
  if (!file_ || used_ + bytes > file_->bytes()) {
    file_ = comm::Mapping::of(comm::make_memory_file("shoal-state", std::max(bytes, kFileBytes)), /*keeps_file=*/true);
    used_ = 0;
  }
  std::byte* block = file_->data() + std::exchange(used_, used_ + bytes);
  comm::make_present(block, bytes, /*for_writing=*/true);
  return {block,
          [file = file_, bytes, is_bequeathed = is_bequeathed_, birthplace = comm::Birthplace()](std::byte* data) {
            if (!*is_bequeathed && birthplace.is_this_process()) madvise(data, bytes, MADV_REMOVE);
          }};
}

}  // namespace shoal::survival
