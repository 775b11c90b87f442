#include "fsdp/gradients/reduction_batch.hpp"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "fsdp/unit/unit_state.hpp"

namespace shoal::fsdp {
namespace {

double divide_factor(const UnitState& unit) {
  const double factor = unit.controls.gradient_divide_factor.value_or(unit.mesh.data_size());
  if (std::isfinite(factor) && factor != 0) return factor;
  throw std::invalid_argument(c10::str("The gradient divide factor of ", unit.title(), " is ", factor, "."));
}

/// Such a gradient may need a collective on another group, whose ranks must reach it at the same point of backward.
bool adapts_gradients(const UnitState& unit) {
  return unit.controls.rework_gradients || std::ranges::any_of(unit.parameters, &WholeParameter::adapts_gradient);
}

/// Whether the user has asked for the piece's gradients in another dtype than its weights', or one has come so.
bool expects_wide_gradient(const Gradients& gradients, std::size_t piece) {
  const UnitState& unit = gradients.unit();
  const auto is_wide = [&](std::size_t parameter) {
    const at::Tensor& weight = unit.parameters[parameter].tensor();
    return weight.requires_grad() && weight.grad_dtype().value_or(weight.scalar_type()) != weight.scalar_type();
  };
  return gradients.is_wide(piece) || std::ranges::any_of(unit.store.layout().pieces[piece].parameters, is_wide);
}

/// Shoal's backend sums narrow types in fp32 anyway, so widening them first would only double the traffic.
bool may_stay_narrow(const UnitState& unit, std::size_t segment) {
  return unit.fast_reduction() != nullptr && unit.reduce_dtype(segment) == c10::kFloat &&
         c10::isReducedFloatingType(unit.store.compute_dtype(segment)) && is_reduced_plainly(unit);
}

bool may_join(const ReductionBatch& a, const ReductionBatch& b) {
  const auto target_dtype = [](const ReductionBatch& batch) { return batch.parts.front().target.local.scalar_type(); };
  return may_regroup(a.unit()) && may_regroup(b.unit()) && same_groups(a.unit().mesh, b.unit().mesh) &&
         a.dtype == b.dtype && a.sum_dtype == b.sum_dtype && a.scale == b.scale && a.deferred == b.deferred &&
         (a.deferred || target_dtype(a) == target_dtype(b));
}

void append(std::vector<ReductionBatch>& batches, ReductionBatch batch) {
  if (batch.numel == 0) return;
  if (batches.empty() || !may_join(batches.back(), batch)) return batches.push_back(std::move(batch));
  ReductionBatch& joined = batches.back();
  for (ReductionBatch::Part& part : batch.parts) {
    part.offset += joined.numel;
    joined.parts.push_back(std::move(part));
  }
  joined.numel += batch.numel;
}

}  // namespace

std::string ReductionBatch::label(std::string_view action) const {
  const UnitState& last = parts.back().gradients->unit();
  return unit().label(action) + (&last == &unit() ? "" : last.label(" up to"));
}

ReductionBatch empty_batch(const UnitState& unit, std::size_t segment, bool is_wide) {
  const c10::ScalarType dtype = unit.reduce_dtype(segment);
  const c10::ScalarType sent = !is_wide && may_stay_narrow(unit, segment) ? unit.store.compute_dtype(segment) : dtype;
  if (unit.controls.sums_in_order) return {.dtype = sent, .sum_dtype = sent, .is_in_order = true};
  return {.dtype = sent,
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

bool may_regroup(const UnitState& unit) {
  return unit.hosts.apart && !unit.controls.sums_in_order && is_reduced_plainly(unit);
}

void add_to_batches(std::vector<ReductionBatch>& batches, Gradients& gradients, const std::vector<at::Tensor>& whole,
                    const std::vector<bool>& wanted, bool deferred, Counters& counters) {
  const UnitState& unit = gradients.unit();
  const Layout& layout = unit.store.layout();
  for (std::size_t segment = 0; segment < layout.segments.size(); ++segment) {
    ReductionBatch wide = empty_batch(unit, segment, /*is_wide=*/true);
    ReductionBatch narrow = empty_batch(unit, segment, deferred);
    for (const std::size_t piece : layout.segments[segment].pieces) {
      if (!wanted[piece] || !gradients.is_owed(piece)) continue;
      const bool is_narrow = narrow.dtype != wide.dtype && !expects_wide_gradient(gradients, piece);
      ReductionBatch& batch = is_narrow ? narrow : wide;
      ReductionBatch::Part& part = batch.parts.emplace_back(ReductionBatch::Part{&gradients, piece, batch.numel});
      for (const std::size_t parameter : layout.pieces[piece].parameters) {
        part.whole.push_back(is_narrow ? gradients.round(parameter, whole[parameter], batch.dtype) : whole[parameter]);
      }
      if (!batch.deferred) part.target = gradients.target(piece, counters);
      batch.numel += layout.pieces[piece].block;
    }
    append(batches, std::move(narrow));
    append(batches, std::move(wide));
  }
}

}  // namespace shoal::fsdp
