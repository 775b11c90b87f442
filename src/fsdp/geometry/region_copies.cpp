#include "fsdp/geometry/region_copies.hpp"

#include <cstdint>

namespace shoal::fsdp {
namespace {

/// Calls `copy` with each box of the region, as a view of `whole` and as one of `local`.
template <typename Copy>
void for_each_box(const at::Tensor& whole, const at::Tensor& local, const Region& region, std::int64_t dim,
                  const Copy& copy) {
  if (dim == std::ssize(region)) return copy(whole, local);
  std::int64_t position = 0;
  for (const auto& [first, count] : region[dim]) {
    for_each_box(whole.narrow(dim, first, count), local.narrow(dim, position, count), region, dim + 1, copy);
    position += count;
  }
}

}  // namespace

void copy_from_region(const at::Tensor& local, const at::Tensor& whole, const Region& region) {
  for_each_box(whole, local, region, 0, [](const at::Tensor& box, const at::Tensor& part) { part.copy_(box); });
}

void copy_into_region(const at::Tensor& whole, const Region& region, const at::Tensor& local) {
  for_each_box(whole, local, region, 0, [](const at::Tensor& box, const at::Tensor& part) { box.copy_(part); });
}

at::Tensor take_region(const at::Tensor& whole, const Region& region) {
  at::Tensor local = whole.new_empty(shape_of(region));
  copy_from_region(local, whole, region);
  return local;
}

}  // namespace shoal::fsdp
