#include "fsdp/schedule/gradient_flow.hpp"

#include <algorithm>
#include <exception>
#include <utility>

#include "fsdp/runtime/tensors.hpp"

namespace shoal::fsdp {
namespace {

bool same_groups(const Mesh& a, const Mesh& b) {
  const auto backend = [](const std::optional<Group>& group) { return group ? group->backend().get() : nullptr; };
  return backend(a.shard) == backend(b.shard) && backend(a.replicas) == backend(b.replicas);
}

}  // namespace

void GradientFlow::reduce(ScheduledUnit& unit) {
  pass_.prepare(unit, Purpose::Backward);
  if (!unit.controls.requires_gradient_sync) return unit.gradients.set_aside();
  if (std::ranges::find(reduced_, &unit) == reduced_.end()) reduced_.push_back(&unit);
  reducer_.start(unit.gradients);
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
  const auto is_waiting = [](const auto& unit) {
    return unit->gradients.has_set_aside() || unit->gradients.has_partial();
  };
  if (std::ranges::any_of(units_, is_waiting)) {
    TORCH_WARN("Shoal dropped the gradients that were accumulating without sync. Start the step again.");
  }
  for (const auto& unit : units_) unit->gradients.discard();
}

}  // namespace shoal::fsdp
