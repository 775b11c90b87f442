#include "fsdp/runtime/relocation.hpp"

#include "fsdp/runtime/storages.hpp"

namespace shoal::fsdp {

const void* address_of(const at::Tensor& tensor) {
  return static_cast<const char*>(address_of(tensor.storage())) + tensor.storage_offset() * tensor.element_size();
}

bool can_relocate(const at::Tensor& tensor) { return fills_its_storage(tensor) && owns_its_memory(tensor.storage()); }

void relocate(const at::Tensor& tensor, const at::Tensor& room) {
  room.copy_(tensor.detach());
  attach(tensor, room, 0);
}

}  // namespace shoal::fsdp
