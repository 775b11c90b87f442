#include "fsdp/schedule/gradient_flow.hpp"

#include <algorithm>
#include <exception>
#include <utility>

#include "fsdp/runtime/joined_transfers.hpp"
#include "fsdp/runtime/tensors.hpp"

namespace shoal::fsdp {

void GradientFlow::join_small_reductions(std::vector<Step>& steps) const {
  std::vector<Step*> reductions;
  std::vector<std::int64_t> bytes;
  for (Step& step : steps) {
    const ScheduledUnit& unit = units_[step.unit];
    if (step.action != Action::Reduce || !may_regroup(unit)) continue;
    reductions.push_back(&step);
    bytes.push_back(0);
    const Layout& layout = unit.store.layout();
    for (std::size_t index = 0; index < layout.pieces.size(); ++index) {
      const Piece& piece = layout.pieces[index];
      if (unit.gradients.is_owed(index)) bytes.back() += bytes_of(piece.numel, unit.store.compute_dtype(piece.segment));
    }
  }
  auto next = reductions.begin();
  for (std::size_t count : join_transfers(bytes)) {
    while (count-- > 0) (*next++)->joins_next = count > 0;
  }
}

void GradientFlow::begin() {
  has_reduced_ = false;
  for (const auto& unit : units_) unit->gradients.note_waiting();
}

void GradientFlow::note_reduced(ScheduledUnit& unit) {
  has_reduced_ = true;
  if (std::ranges::find(reduced_, &unit) == reduced_.end()) reduced_.push_back(&unit);
}

void GradientFlow::start_due() { reducer_.start(std::exchange(due_, {})); }

void GradientFlow::reduce(ScheduledUnit& unit, bool joins_next) {
  pass_.prepare(unit, Purpose::Backward);
  TORCH_CHECK(
      !unit.controls.sums_in_order ||
          (is_reduced_plainly(unit) && unit.syncs_gradients() && !unit.controls.gradient_divide_factor && !stepper_),
      "microbatches sums the gradients itself, after each backward, but ", unit.title(), " has sync turned off, ",
      "a divide factor, a hook or collective of its own, tensor parallelism, or backward_and_step.");
  std::vector<std::size_t> early = std::exchange(early_[unit.index], {});
  if (!unit.controls.requires_gradient_sync) return unit.gradients.defer();
  note_reduced(unit);
  if (std::ranges::count(due_, &unit.gradients, &Reducer::Due::gradients) == 0) {
    due_.push_back({&unit.gradients, std::move(early)});
  }
  if (!joins_next) start_due();
}

void GradientFlow::reduce_and_step(ScheduledUnit& unit) {
  step_waiting_unit();
  {
    const PlainOps plain;
    // A rank that has the reduced gradients writes its shards, which may be this rank's weights.
    for (WholeParameter& whole : unit.parameters) {
      if (whole.tensor().requires_grad()) whole.withdraw();
    }
    reduce(unit);
  }
  unit.is_stepped = true;
  waiting_ = &unit;
  if (reducer_.is_idle()) step_waiting_unit();
}

void GradientFlow::step_waiting_unit() {
  ScheduledUnit* unit = std::exchange(waiting_, nullptr);
  if (unit == nullptr) return;
  std::vector<Delivery> deliveries;
  {
    const PlainOps plain;
    reducer_.finish();
    await_reduced({&unit, 1});
    std::erase(reduced_, unit);
    deliveries = publish({&unit->gradients});
    unit->gradients.disown_buffers();
  }
  std::vector<at::Tensor> shards;
  for (Delivery& delivery : deliveries) {
    delivery.accumulate();
    shards.push_back(delivery.shard);
  }
  for (const Delivery& delivery : deliveries) delivery.announce();
  if (!shards.empty()) stepper_(shards);
}

void GradientFlow::reduce_early(ScheduledUnit& unit, std::span<const std::size_t> pieces) {
  pass_.prepare(unit, Purpose::Backward);
  if (!may_regroup(unit)) return;
  note_reduced(unit);
  early_[unit.index].insert(early_[unit.index].end(), pieces.begin(), pieces.end());
  reducer_.start_early(unit.gradients, pieces);
}

void GradientFlow::reduce_factored(ScheduledUnit& unit, std::size_t piece, const Tap::Factors& factors) {
  pass_.prepare(unit, Purpose::Backward);
  note_reduced(unit);
  if (std::ranges::count(early_[unit.index], piece) == 0) early_[unit.index].push_back(piece);
  std::visit([&](const auto& each) { fsdp::reduce_factored(unit.gradients, piece, each, context_); }, factors);
}

void GradientFlow::wait_for_reductions() {
  const PlainOps plain;
  reducer_.finish();
  // The thread that asks need not be on the compute stream, so the host waits.
  const Marker reduced = context_.streams.mark(StreamRole::Reduce);
  Streams::block_host(reduced);  // order: a reduction has ended before autograd adds to its grad, or it is dropped
}

void GradientFlow::before_accumulation_into(const c10::TensorImpl* tensor) {
  const auto is_it = [&](const Shard& shard) { return shard.parameter.unsafeGetTensorImpl() == tensor; };
  const auto has_it = [&](const ScheduledUnit* unit) { return std::ranges::any_of(unit->store.shards(), is_it); };
  if (std::ranges::any_of(reduced_, has_it)) wait_for_reductions();
}

void GradientFlow::publish() {
  start_due();
  reducer_.end_scatters();
  // What no step covered: gradients from earlier backwards, and those that came out of turn.
  for (std::size_t index = units_.size(); index-- > 0;) {
    ScheduledUnit& unit = units_[index];
    if (unit.phase == Phase::Summoned) continue;
    if (unit.gradients.unreduced || (unit.gradients.has_partial() && unit.syncs_gradients())) reduce(unit);
  }
  reducer_.finish();
  waiting_ = nullptr;
  if (!reduced_.empty()) await_reduced(reduced_);
  has_published_ = false;
  std::erase_if(reduced_, [](const ScheduledUnit* unit) { return !unit->syncs_gradients(); });
  while (!reduced_.empty()) {
    const UnitGroups& mesh = reduced_.front()->mesh;
    std::vector<Gradients*> same_mesh;
    std::erase_if(reduced_, [&](ScheduledUnit* unit) {
      if (same_groups(unit->mesh, mesh)) same_mesh.push_back(&unit->gradients);
      return same_groups(unit->mesh, mesh);
    });
    for (Delivery& delivery : publish(same_mesh)) pass_.deliver_later(std::move(delivery));
  }
}

void GradientFlow::await_reduced(std::span<ScheduledUnit* const> units) {
  const Streams& streams = context_.streams;
  const Marker reduced = streams.mark(StreamRole::Reduce);
  streams.wait(StreamRole::Compute, reduced);  // order: gradients are reduced before the optimizer reads them
  const auto is_offloaded = [&](const ScheduledUnit* unit) { return unit->store.home() != context_.device; };
  const bool offloaded = std::ranges::any_of(units, is_offloaded);
  if (offloaded) Streams::block_host(reduced);  // order: gradients have reached the host before it reads them
  if (!std::exchange(has_published_, true)) usage_.check_earlier();
}

void GradientFlow::reduce_rests(const std::vector<Gradients*>& same_mesh, std::span<const Usage> used) {
  auto flag = used.begin();
  for (Gradients* gradients : same_mesh) {
    std::vector<std::size_t> rounded;
    for (std::size_t piece = 0; piece < gradients->unit().store.shards().size(); ++piece) {
      if (*flag++ != Usage::Rounded) continue;
      gradients->widen(piece);
      rounded.push_back(piece);
    }
    if (rounded.empty()) continue;
    reducer_.start_early(*gradients, rounded);
    reducer_.finish();
  }
}

std::vector<Delivery> GradientFlow::publish(const std::vector<Gradients*>& same_mesh) {
  const std::vector<Usage> used = usage_.run(same_mesh);
  reduce_rests(same_mesh, used);
  auto flag = used.begin();
  std::vector<Delivery> deliveries;
  for (Gradients* gradients : same_mesh) {
    const ShardStore& store = gradients->unit().store;
    for (std::size_t piece = 0; piece < store.shards().size(); ++piece) {
      if (auto delivery = gradients->publish(piece, *flag++ != Usage::None)) deliveries.push_back(*std::move(delivery));
    }
    // A device's allocator gives their memory to the next step's activations.
    if (!store.home().is_cpu()) gradients->disown_buffers();
  }
  return deliveries;
}

void GradientFlow::abandon() noexcept {
  try {
    wait_for_reductions();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the group reports its failure again when used.
  }
  const bool has_reduced = std::exchange(has_reduced_, false);
  reduced_.clear();
  waiting_ = nullptr;
  has_published_ = false;
  due_.clear();
  early_.assign(units_.size(), {});
  for (const auto& unit : units_) {
    unit->decoys.drop();
    unit->gradients.abandon(has_reduced);
  }
}

}  // namespace shoal::fsdp
