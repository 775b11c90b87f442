#include "fsdp/runtime/relocation.hpp"

#include "fsdp/runtime/storages.hpp"

namespace shoal::fsdp {

bool can_relocate(const at::Tensor& tensor) { return fills_its_storage(tensor) && owns_its_memory(tensor.storage()); }

void relocate(const at::Tensor& tensor, const at::Tensor& room) {
  room.copy_(tensor.detach());
  attach(tensor, room, 0);
}

}  // namespace shoal::fsdp
