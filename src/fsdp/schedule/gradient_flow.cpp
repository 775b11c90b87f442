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

void GradientFlow::start_due() { reducer_.start(std::exchange(due_, {})); }

void GradientFlow::reduce(ScheduledUnit& unit, bool joins_next) {
  pass_.prepare(unit, Purpose::Backward);
  std::vector<std::size_t> early = std::exchange(early_[unit.index], {});
  if (!unit.controls.requires_gradient_sync) return unit.gradients.set_aside();
  if (std::ranges::find(reduced_, &unit) == reduced_.end()) reduced_.push_back(&unit);
  if (std::ranges::count(due_, &unit.gradients, &Reducer::Due::gradients) == 0) {
    due_.push_back({&unit.gradients, std::move(early)});
  }
  if (!joins_next) start_due();
}

void GradientFlow::reduce_early(ScheduledUnit& unit, std::span<const std::size_t> pieces) {
  pass_.prepare(unit, Purpose::Backward);
  if (!may_regroup(unit)) return;
  if (std::ranges::find(reduced_, &unit) == reduced_.end()) reduced_.push_back(&unit);
  early_[unit.index].insert(early_[unit.index].end(), pieces.begin(), pieces.end());
  reducer_.start_early(unit.gradients, pieces);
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
  if (reduced_.empty()) return;

  const Streams& streams = context_.streams;
  const Marker reduced = streams.mark(StreamRole::Reduce);
  streams.wait(StreamRole::Compute, reduced);  // order: gradients are reduced before the optimizer reads them
  const auto is_offloaded = [&](const ScheduledUnit* unit) { return unit->store.home() != context_.device; };
  const bool offloaded = std::ranges::any_of(reduced_, is_offloaded);
  if (offloaded) Streams::block_host(reduced);  // order: gradients have reached the host before it reads them

  usage_.check_earlier();
  std::erase_if(reduced_, [](const ScheduledUnit* unit) { return !unit->syncs_gradients(); });
  while (!reduced_.empty()) {
    const Mesh& mesh = reduced_.front()->mesh;
    std::vector<Gradients*> same_mesh;
    std::erase_if(reduced_, [&](ScheduledUnit* unit) {
      if (same_groups(unit->mesh, mesh)) same_mesh.push_back(&unit->gradients);
      return same_groups(unit->mesh, mesh);
    });
    publish(same_mesh);
  }
}

void GradientFlow::publish(const std::vector<Gradients*>& same_mesh) {
  const std::vector<bool> used = usage_.run(same_mesh);
  auto flag = used.begin();
  for (Gradients* gradients : same_mesh) {
    for (std::size_t piece = 0; piece < gradients->unit().store.shards().size(); ++piece) {
      if (std::optional<Delivery> delivery = gradients->publish(piece, *flag++)) {
        pass_.deliver_later(*std::move(delivery));
      }
    }
  }
}

void GradientFlow::discard() noexcept {
  try {
    wait_for_reductions();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the group reports its failure again when used.
  }
  reduced_.clear();
  due_.clear();
  early_.assign(units_.size(), {});
  const auto is_waiting = [](const auto& unit) {
    return unit->gradients.has_set_aside() || unit->gradients.has_partial();
  };
  if (std::ranges::any_of(units_, is_waiting)) {
    TORCH_WARN("Shoal dropped the gradients that were accumulating without sync. Start the step again.");
  }
  for (const auto& unit : units_) unit->gradients.discard();
}

}  // namespace shoal::fsdp
