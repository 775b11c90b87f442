#include "fsdp/gradients/partial_sums.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "fsdp/runtime/agreement.hpp"
#include "fsdp/runtime/collectives.hpp"

namespace shoal::fsdp {
namespace {

using Placements = std::vector<Placement>;

/// A rank without a gradient learns along which axes the others' are partial.
std::optional<Placements> agree_on_placements(const OuterSpec& outer, std::optional<Placements> own,
                                              c10::Device device) {
  Placements placed = outer.spec.placements();
  if (std::ranges::none_of(outer.axes, [&](std::size_t axis) { return placed[axis].is_replicate(); })) return own;
  std::vector<bool> partial;
  std::vector<Group> groups;
  for (const std::size_t axis : outer.axes) {
    partial.push_back(own && own->at(axis).is_partial());
    groups.push_back(outer.spec.mesh().axes()[axis].group);
  }
  partial = on_any_rank(partial, groups, device, "find the gradients that are partial sums");
  if (own || std::count(partial.begin(), partial.end(), true) == 0) return own;
  for (std::size_t index = 0; index < partial.size(); ++index) {
    if (partial[index]) placed[outer.axes[index]] = Placement::partial();
  }
  return placed;
}

/// A tensor subclass's values are what it copies into a plain tensor, as in FSDP2.
at::Tensor plain_copy(const at::Tensor& tensor, c10::ScalarType dtype) {
  return at::empty(tensor.sizes(), at::TensorOptions(tensor.device()).dtype(dtype)).copy_(tensor.detach().to_dense());
}

at::Tensor redistribute(const UnitState& unit, const WholeParameter& whole, at::Tensor local, Placements placements) {
  const OuterSpec& outer = whole.description().outer.value();
  const TensorSpec& wanted = outer.spec;
  c10::ScalarType dtype = local.scalar_type();
  if (local.is_floating_point()) dtype = unit.options.mixed_precision.reduce_dtype.value_or(dtype);
  Collectives collectives(unit.device);
  for (std::size_t axis = 0; axis < placements.size(); ++axis) {
    if (!placements[axis].is_partial()) continue;
    placements[axis] = Placement::replicate();
    // The unit's own reduction adds up the data parallel ranks' terms.
    if (std::ranges::count(outer.axes, axis) == 0) continue;
    local = plain_copy(local, dtype);
    const std::string label = c10::str("sum the gradient of ", whole.name(), "; ranks that differ in using it need ",
                                       "set_reduce_scatter_unused_params(True)");
    collectives.wait(collectives.all_reduce(wanted.mesh().axes().at(axis).group, label, local));
  }
  const TensorSpec given(wanted.mesh(), placements, wanted.shape());
  if (given.placements() == wanted.placements()) return local;
  return wanted.local_part(given.cutting_groups().empty() ? local : given.full_tensor(local));
}

}  // namespace

at::Tensor settle_gradient(const UnitState& unit, std::size_t parameter, const at::Tensor& gradient) {
  auto [local, placements] =
      gradient.defined() ? unit.adapter->unwrap_gradient(GradientOf::Whole, parameter, gradient) : LocalGradient();
  if (local.defined() && local.unsafeGetTensorImpl()->is_python_dispatch())
    local = plain_copy(local, local.scalar_type());
  const WholeParameter& whole = unit.parameters[parameter];
  const std::optional<OuterSpec>& outer = whole.description().outer;
  if (!outer) return local;
  if (outer->gradient) placements = outer->gradient;
  if (unit.controls.may_be_unused && whole.tensor().requires_grad()) {
    if (!outer->gradient) placements = agree_on_placements(*outer, placements, unit.device);
    const c10::ScalarType dtype = unit.options.mixed_precision.reduce_dtype.value_or(whole.tensor().scalar_type());
    if (placements && !local.defined())
      local = at::zeros(whole.values().sizes(), whole.values().options().dtype(dtype));
  }
  return local.defined() && placements ? redistribute(unit, whole, local, *placements) : local;
}

}  // namespace shoal::fsdp
