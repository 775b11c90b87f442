#include "fsdp/schedule/early_reductions.hpp"

#include <algorithm>
#include <unordered_map>

#include "fsdp/gradients/reduction_batch.hpp"
#include "fsdp/runtime/tensors.hpp"
#include "fsdp/schedule/plan_agreement.hpp"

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
std::vector<std::uint64_t> describe_plan(const Graph& graph, const std::vector<Step>& steps) {
  std::vector<std::uint64_t> words{graph.operations.size()};
  for (const Step& step : steps) {
    const auto later = std::ranges::lower_bound(graph.operations, step.node, {}, &Graph::Operation::number);
    words.insert(words.end(), {static_cast<std::uint64_t>(step.action), step.unit, step.pieces.size(),
                               static_cast<std::uint64_t>(later - graph.operations.begin())});
    words.insert(words.end(), step.pieces.begin(), step.pieces.end());
  }
  return words;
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
  plan_ = describe_plan(graph, steps_);
}

void EarlyReductions::agree_on(std::vector<Step>& steps, const UnitTree& units, Collectives& collectives) const {
  if (units_.empty()) return;
  const std::vector<std::size_t> differing = find_disagreement(plan_, units_, units, collectives);
  steps = steps_;
  std::erase_if(steps, [&](const Step& step) {
    return step.action == Action::ReduceEarly && std::ranges::count(differing, step.unit) > 0;
  });
}

}  // namespace shoal::fsdp
