#include "fsdp/runtime/agreement.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>

#include "fsdp/runtime/collectives.hpp"
#include "fsdp/runtime/storages.hpp"
#include "fsdp/runtime/tensors.hpp"

namespace shoal::fsdp {

void maximum_over(std::span<const Group> groups, c10::Device device, const std::string& label,
                  const at::Tensor& tensor) {
  const PlainOps plain;
  const at::Tensor on_device = at::empty(tensor.sizes(), tensor.options().device(device)).copy_(tensor);
  Collectives collectives(device);
  for (const Group& group : groups) {
    collectives.wait(collectives.all_reduce(group, label, on_device, c10d::ReduceOp::MAX));
  }
  tensor.copy_(on_device);
}

void combine(std::span<Bounds> bounds, std::span<const Group> groups, c10::Device device, const std::string& label) {
  if (bounds.empty()) return;
  const PlainOps plain;
  maximum_over(groups, device, label, at::from_blob(bounds.data(), {2 * std::ssize(bounds)}, c10::kLong));
}

std::vector<bool> on_any_rank(std::vector<bool> flags, std::span<const Group> groups, c10::Device device,
                              const std::string& label) {
  std::vector<Bounds> bounds(flags.size());
  std::transform(flags.begin(), flags.end(), bounds.begin(), Bounds::of);
  combine(bounds, groups, device, label);
  for (std::size_t index = 0; index < flags.size(); ++index) flags[index] = bounds[index].greatest != 0;
  return flags;
}

std::optional<std::size_t> first_difference(const std::vector<std::uint64_t>& numbers, const std::vector<Group>& groups,
                                            c10::Device device, const std::string& label) {
  std::vector<Bounds> bounds(numbers.size());
  std::ranges::transform(numbers, bounds.begin(), Bounds::of);
  combine(bounds, groups, device, label);
  const auto found = std::ranges::find_if(bounds, &Bounds::differ);
  return found == bounds.end() ? std::nullopt : std::optional<std::size_t>(found - bounds.begin());
}

std::uint64_t digest_of_values(const at::Tensor& tensor) {
  const PlainOps plain;
  const at::Tensor dense = dense_on(c10::kCPU, tensor);
  return digest_of(dense.const_data_ptr(), dense.nbytes());
}

}  // namespace shoal::fsdp
