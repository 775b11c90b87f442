#include "fsdp/gradients/reduction_batch.hpp"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "fsdp/unit/unit_state.hpp"

namespace shoal::fsdp {
namespace {

double divide_factor(const UnitState& unit) {
  const double factor =
      unit.controls.gradient_divide_factor.value_or(unit.mesh.shard_size() * unit.mesh.replica_count());
  if (std::isfinite(factor) && factor != 0) return factor;
  throw std::invalid_argument(c10::str("The gradient divide factor of ", unit.title(), " is ", factor, "."));
}

/// Such a gradient may need a collective on another group, whose ranks must reach it at the same point of backward.
bool adapts_gradients(const UnitState& unit) {
  return unit.reworks_gradients || std::ranges::any_of(unit.parameters, &WholeParameter::adapts_gradient);
}

/// Whether every gradient of the unit comes in the dtype of its weight.
bool gradients_are_narrow(const UnitState& unit) {
  const auto is_narrow = [](const WholeParameter& whole) {
    const at::Tensor& weight = whole.tensor();
    return !weight.requires_grad() || weight.grad_dtype() == weight.scalar_type();
  };
  return !adapts_gradients(unit) && std::ranges::all_of(unit.parameters, is_narrow);
}

bool may_join(const ReductionBatch& a, const ReductionBatch& b) {
  const auto target_dtype = [](const ReductionBatch& batch) { return batch.parts.front().target.local.scalar_type(); };
  return may_regroup(a.unit()) && may_regroup(b.unit()) && same_groups(a.unit().mesh, b.unit().mesh) &&
         a.dtype == b.dtype && a.sum_dtype == b.sum_dtype && a.scale == b.scale && a.deferred == b.deferred &&
         (a.deferred || target_dtype(a) == target_dtype(b));
}

}  // namespace

std::string ReductionBatch::label(std::string_view action) const {
  const UnitState& last = parts.back().gradients->unit();
  return unit().label(action) + (&last == &unit() ? "" : last.label(" up to"));
}

ReductionBatch empty_batch(const Gradients& gradients, std::size_t segment, bool set_aside) {
  const UnitState& unit = gradients.unit();
  const c10::ScalarType dtype = gradients.reduce_dtype(segment);
  // Shoal's backend sums narrow types in fp32 anyway, so widening them first would only double the traffic.
  const c10::ScalarType compute = unit.store.compute_dtype(segment);
  const bool stays_narrow = unit.fast_reduction() != nullptr && !set_aside && dtype == c10::kFloat &&
                            c10::isReducedFloatingType(compute) && gradients_are_narrow(unit);
  return {.dtype = stays_narrow ? compute : dtype,
          .sum_dtype = dtype,
          .scale = 1 / divide_factor(unit),
          .deferred = unit.mesh.replicas && !unit.controls.requires_all_reduce};
}

bool has_custom_reduction(const UnitState& unit) {
  return unit.controls.custom_reduce_scatter() || unit.controls.custom_all_reduce();
}

bool is_reduced_plainly(const UnitState& unit) {
  const UnitControls& controls = unit.controls;
  return controls.requires_gradient_sync && !controls.all_reduce_hook && !has_custom_reduction(unit) &&
         !adapts_gradients(unit);
}

bool may_regroup(const UnitState& unit) { return unit.hosts.apart && is_reduced_plainly(unit); }

void add_to_batches(std::vector<ReductionBatch>& batches, Gradients& gradients, const std::vector<at::Tensor>& whole,
                    const std::vector<bool>& wanted, bool set_aside, Counters& counters) {
  const Layout& layout = gradients.unit().store.layout();
  for (std::size_t segment = 0; segment < layout.segments.size(); ++segment) {
    ReductionBatch batch = empty_batch(gradients, segment, set_aside);
    for (const std::size_t piece : layout.segments[segment].pieces) {
      if (!wanted[piece] || !gradients.is_owed(piece)) continue;
      ReductionBatch::Part& part = batch.parts.emplace_back(ReductionBatch::Part{&gradients, piece, batch.numel});
      for (const std::size_t parameter : layout.pieces[piece].parameters) part.whole.push_back(whole[parameter]);
      if (!batch.deferred) part.target = gradients.target(piece, counters);
      batch.numel += layout.pieces[piece].block;
    }
    if (batch.numel == 0) continue;
    if (batches.empty() || !may_join(batches.back(), batch)) {
      batches.push_back(std::move(batch));
      continue;
    }
    ReductionBatch& joined = batches.back();
    for (ReductionBatch::Part& part : batch.parts) {
      part.offset += joined.numel;
      joined.parts.push_back(std::move(part));
    }
    joined.numel += batch.numel;
  }
}

}  // namespace shoal::fsdp
