#include "fsdp/runtime/heap.hpp"

#include <malloc.h>

#include <cstddef>
#include <cstdlib>

namespace shoal::fsdp {

void keep_freed_gradients_in_heap() {
  // Freeing a mapped chunk of under 32 MiB teaches malloc to keep twice that much. Unlike mallopt, this leaves alone
  // any threshold that the user has set. The chunk is never touched, so it costs no memory.
  constexpr std::size_t chunk_bytes = std::size_t{31} << 20;
  void* volatile chunk = std::malloc(chunk_bytes);  // NOLINT(cppcoreguidelines-no-malloc)
  std::free(chunk);                                 // NOLINT(cppcoreguidelines-no-malloc)
}

void trim_heap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace shoal::fsdp
