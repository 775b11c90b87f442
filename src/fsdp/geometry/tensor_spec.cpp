#include <c10/core/GradMode.h>

#include <stdexcept>
#include <utility>

#include "fsdp/geometry/region_copies.hpp"
#include "shoal/backend/label.hpp"
#include "shoal/fsdp/mesh.hpp"

namespace shoal {
namespace {

void check_shape(const at::Tensor& tensor, c10::IntArrayRef expected, const char* what) {
  if (tensor.sizes() == expected) return;
  throw std::invalid_argument(c10::str(what, " must have the shape ", expected, ", not ", tensor.sizes(), "."));
}

}  // namespace

TensorSpec::TensorSpec(Mesh mesh, std::vector<Placement> placements, std::vector<std::int64_t> shape)
    : mesh_(std::move(mesh)),
      placements_(std::move(placements)),
      shape_(std::move(shape)),
      region_(region_of(shape_, placements_, mesh_.shape(), mesh_.coordinate())) {
  for (Placement& placement : placements_) placement = placement.normalized(std::ssize(shape_));
}

std::vector<Group> TensorSpec::cutting_groups() const {
  std::vector<Group> groups;
  for (std::size_t axis = 0; axis < placements_.size(); ++axis) {
    const Group& group = mesh_.axes()[axis].group;
    if (placements_[axis].is_shard() && group.size() > 1) groups.push_back(group);
  }
  return groups;
}

at::Tensor TensorSpec::local_part(const at::Tensor& whole) const {
  check_shape(whole, shape_, "The whole tensor");
  const c10::NoGradGuard no_grad;
  at::Tensor local = fsdp::take_region(whole, region_);
  for (std::size_t axis = 0; axis < placements_.size(); ++axis) {
    if (placements_[axis].is_partial() && mesh_.axes()[axis].group.rank() != 0) local.zero_();
  }
  return local;
}

at::Tensor TensorSpec::full_tensor(const at::Tensor& local) const {
  check_shape(local, shape_of(region_), "This rank's local tensor");
  const c10::NoGradGuard no_grad;
  const Label label(c10::str("put together a tensor of shape ", c10::IntArrayRef(shape_)));
  at::Tensor whole = local.new_zeros(shape_);
  fsdp::copy_into_region(whole, region_, local);
  // All ranks but one have zeros in each place, so a sum of bytes is exact in every dtype.
  for (const Group& group : cutting_groups()) group.all_reduce(whole.view({-1}).view(c10::kByte));
  for (std::size_t axis = 0; axis < placements_.size(); ++axis) {
    if (placements_[axis].is_partial()) mesh_.axes()[axis].group.all_reduce(whole);
  }
  return whole;
}

}  // namespace shoal
