#include "fsdp/schedule/early_reductions.hpp"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <unordered_map>

#include "fsdp/gradients/reduction_batch.hpp"
#include "fsdp/runtime/storages.hpp"
#include "fsdp/runtime/tensors.hpp"

namespace shoal::fsdp {
namespace {

/// Every call costs a round of hops, which a smaller bucket would not repay.
constexpr std::int64_t kLeastBucketBytes = std::int64_t{1} << 20;
constexpr std::int64_t kMostBuckets = 8;

/// With no last uses yet.
std::vector<PieceUse> pieces_of(const ScheduledUnit& unit) {
  const Layout& layout = unit.store.layout();
  std::vector<PieceUse> pieces;
  pieces.reserve(layout.pieces.size());
  for (const Piece& piece : layout.pieces) {
    pieces.push_back({bytes_of(piece.block * layout.ranks, unit.store.compute_dtype(piece.segment))});
  }
  return pieces;
}

std::int64_t bytes_in(const std::vector<PieceUse>& pieces) {
  std::int64_t bytes = 0;
  for (const PieceUse& piece : pieces) bytes += piece.bytes;
  return bytes;
}

void find_last_uses(const Graph& graph, const std::unordered_map<const c10::TensorImpl*, PieceUse*>& by_tensor) {
  std::unordered_map<const torch::autograd::Node*, PieceUse*> by_node;
  for (const Graph::Leaf& leaf : graph.leaves) {
    if (const auto found = by_tensor.find(leaf.tensor); found != by_tensor.end()) by_node[leaf.node] = found->second;
  }
  for (const Graph::Operation& operation : graph.operations) {
    for (const auto& edge : operation.node->next_edges()) {
      const auto found = by_node.find(edge.function.get());
      if (found != by_node.end()) found->second->last_use = std::min(found->second->last_use, operation.number);
    }
  }
}

/// Node numbers differ between ranks, so a step is placed by how many of the graph's nodes come after it.
std::int64_t digest_of_plan(const Graph& graph, const std::vector<Step>& steps) {
  std::vector<std::uint64_t> words{graph.operations.size()};
  for (const Step& step : steps) {
    const auto later = std::ranges::lower_bound(graph.operations, step.node, {}, &Graph::Operation::number);
    words.insert(words.end(), {static_cast<std::uint64_t>(step.action), step.unit, step.pieces.size(),
                               static_cast<std::uint64_t>(later - graph.operations.begin())});
    words.insert(words.end(), step.pieces.begin(), step.pieces.end());
  }
  return static_cast<std::int64_t>(fsdp::digest_of(words.data(), words.size() * sizeof(std::uint64_t)) >> 1U);
}

}  // namespace

EarlyReductions::EarlyReductions(const Graph& graph, const UnitTree& units, const std::vector<Step>& steps) {
  std::unordered_map<std::size_t, std::vector<PieceUse>> uses;
  std::unordered_map<const c10::TensorImpl*, PieceUse*> by_tensor;
  for (const Step& step : steps) {
    const ScheduledUnit& unit = units[step.unit];
    if (step.action != Action::Reduce || !may_regroup(unit)) continue;
    std::vector<PieceUse>& pieces = uses[step.unit] = pieces_of(unit);
    if (pieces.size() < 2 || bytes_in(pieces) < 2 * kLeastBucketBytes) continue;
    units_.push_back(step.unit);
    for (std::size_t parameter = 0; parameter < unit.parameters.size(); ++parameter) {
      by_tensor[unit.parameters[parameter].tensor().unsafeGetTensorImpl()] =
          &pieces[unit.store.layout().locations[parameter].piece];
    }
  }
  if (units_.empty()) return;

  steps_ = steps;
  // The numbers of different threads say nothing about the order in which their nodes run.
  const auto on_another_thread = [&](const Graph::Operation& each) {
    return each.thread != graph.operations[0].thread;
  };
  if (std::ranges::none_of(graph.operations, on_another_thread)) find_last_uses(graph, by_tensor);
  for (const std::size_t unit : units_) {
    add_early_reductions(steps_, unit, uses[unit], std::max(kLeastBucketBytes, bytes_in(uses[unit]) / kMostBuckets));
  }
  digest_ = digest_of_plan(graph, steps_);
}

void EarlyReductions::agree_on(std::vector<Step>& steps, const UnitTree& units, Collectives& collectives) const {
  if (units_.empty()) return;
  std::vector<const Mesh*> asked;
  std::vector<const Mesh*> differing;
  const auto is_among = [&](std::size_t unit, const std::vector<const Mesh*>& meshes) {
    return std::ranges::any_of(meshes, [&](const Mesh* mesh) { return same_groups(*mesh, units[unit].mesh); });
  };
  for (const std::size_t unit : units_) {
    if (is_among(unit, asked)) continue;
    asked.push_back(&units[unit].mesh);
    const at::Tensor message = at::empty({2}, at::TensorOptions(c10::kLong));
    auto* bounds = message.mutable_data_ptr<std::int64_t>();
    bounds[0] = digest_;
    bounds[1] = -digest_;
    collectives.all_reduce(*asked.back(), units[unit].label("plan the reduction of"), message, c10d::ReduceOp::MAX);
    if (bounds[0] != -bounds[1]) differing.push_back(asked.back());
  }
  steps = steps_;
  std::erase_if(steps,
                [&](const Step& step) { return step.action == Action::ReduceEarly && is_among(step.unit, differing); });
}

}  // namespace shoal::fsdp
