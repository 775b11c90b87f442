#include "fsdp/gradients/unused_parts.hpp"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "fsdp/runtime/collectives.hpp"
#include "fsdp/runtime/tensors.hpp"

namespace shoal::fsdp {

std::vector<std::size_t> find_parts_used_elsewhere(const Group& group, c10::Device device,
                                                   std::span<const PartUse> uses) {
  const PlainOps plain;
  const at::Tensor own = at::empty({std::ssize(uses)}, at::TensorOptions(c10::kByte));
  std::ranges::transform(uses, own.mutable_data_ptr<std::uint8_t>(), [](PartUse use) { return use == PartUse::Used; });
  const at::Tensor flags = own.to(device, c10::kByte, /*non_blocking=*/true);
  Collectives collectives(device);
  collectives.wait(
      collectives.all_reduce(group, "find the parameters that only some ranks used", flags, c10d::ReduceOp::MAX));
  // Reading the answer would stall a device.
  if (std::ranges::count(uses, PartUse::Unused) == 0) return {};
  const at::Tensor used = flags.cpu();
  std::vector<std::size_t> found;
  for (std::size_t index = 0; index < uses.size(); ++index) {
    if (uses[index] == PartUse::Unused && used.const_data_ptr<std::uint8_t>()[index] != 0) found.push_back(index);
  }
  return found;
}

}  // namespace shoal::fsdp
