#include "fsdp/schedule/factored_reductions.hpp"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "fsdp/schedule/plan_agreement.hpp"

namespace shoal::fsdp {
namespace {

struct LargeMatrix {
  std::size_t unit = 0;
  std::size_t piece = 0;
  /// Some part of its gradient comes whole, so factoring the others would only add calls.
  bool is_whole = false;
  int products = 0;
};

using LargeMatrices = std::unordered_map<const c10::TensorImpl*, LargeMatrix>;

std::vector<FactoredReductions::Site> find_sites(const Graph& graph, LargeMatrices& matrices) {
  std::unordered_map<const torch::autograd::Node*, LargeMatrix*> receivers;
  for (const Graph::Leaf& leaf : graph.leaves) {
    if (const auto found = matrices.find(leaf.tensor); found != matrices.end()) receivers[leaf.node] = &found->second;
  }
  std::vector<std::pair<Tap, const LargeMatrix*>> taps;
  // A transposition is made before the product that uses it.
  for (const Graph::Operation& operation : graph.operations) {
    torch::autograd::Node& node = *operation.node;
    for (std::size_t edge = 0; edge < node.num_outputs(); ++edge) {
      const auto found = receivers.find(node.next_edge(edge).function.get());
      if (found == receivers.end()) continue;
      LargeMatrix& matrix = *found->second;
      if (&node != graph.first && Tap::is_transposition(node)) {
        receivers[&node] = &matrix;
      } else if (auto tap = &node != graph.first ? Tap::at(node, edge) : std::nullopt) {
        // Each product would cost a reduction of the whole matrix.
        matrix.is_whole |= !tap->is_lookup() && ++matrix.products > 1;
        taps.emplace_back(*std::move(tap), &matrix);
      } else {
        matrix.is_whole = true;
      }
    }
  }
  std::vector<FactoredReductions::Site> sites;
  for (auto each = taps.rbegin(); each != taps.rend(); ++each) {
    if (!each->second->is_whole) sites.push_back({std::move(each->first), each->second->unit, each->second->piece});
  }
  return sites;
}

/// Otherwise the nodes' numbers say nothing about the order in which they run.
bool runs_in_turn(const Graph& graph) {
  return std::ranges::all_of(graph.operations, [&](const Graph::Operation& each) {
    return each.thread == graph.operations[0].thread && each.node->device().is_cpu();
  });
}

/// A collective on the one mesh of `products`. Their heights may differ between ranks, and so are no part of the plan.
void keep_worthwhile(std::span<FactoredReductions::Site* const> products, const UnitTree& units,
                     Collectives& collectives) {
  const at::Tensor message = at::empty({std::ssize(products)}, at::TensorOptions(c10::kLong));
  auto* heights = message.mutable_data_ptr<std::int64_t>();
  std::ranges::transform(products, heights, [](const auto* site) { return site->tap.height(); });
  const ScheduledUnit& first = units[products.front()->unit];
  collectives.all_reduce(first.mesh, first.label("count the tokens of"), message, c10d::ReduceOp::SUM);
  for (auto* site : products) site->is_agreed = is_worth_factoring(units[site->unit], site->piece, *heights++);
}

}  // namespace

void FactoredReductions::plan(const Graph& graph, const UnitTree& units, std::span<const Step> steps) {
  LargeMatrices matrices;
  for (const Step& step : steps) {
    if (step.action != Action::Reduce) continue;
    const ScheduledUnit& unit = units[step.unit];
    const std::vector<Piece>& pieces = unit.store.layout().pieces;
    const std::size_t before = matrices.size();
    for (std::size_t piece = 0; piece < pieces.size(); ++piece) {
      if (!may_factor(unit, piece)) continue;
      const at::Tensor& weight = unit.parameters[pieces[piece].parameters.front()].tensor();
      matrices[weight.unsafeGetTensorImpl()] = {step.unit, piece, unit.gradients.has_deferred()};
    }
    if (matrices.size() > before) units_.push_back(step.unit);
  }
  if (units_.empty() || c10::GradMode::is_enabled() || !runs_in_turn(graph)) return;

  sites_ = find_sites(graph, matrices);
  std::size_t steps_before = 0;
  for (const Site& site : sites_) {
    const std::uint64_t number = site.tap.node().sequence_nr();
    while (steps_before < steps.size() && steps[steps_before].node > number) ++steps_before;
    plan_.insert(plan_.end(), {site.unit, site.piece, site.tap.is_lookup() ? 1U : 2U, steps_before});
  }
}

void FactoredReductions::agree(const UnitTree& units, Collectives& collectives) {
  const std::vector<std::size_t> differing = find_disagreement(plan_, units_, units, collectives);
  std::vector<Site*> products;
  for (Site& site : sites_) {
    site.is_agreed = std::ranges::count(differing, site.unit) == 0;
    if (site.is_agreed && !site.tap.is_lookup()) products.push_back(&site);
  }
  for (auto first = products.begin(); first != products.end();) {
    const UnitGroups& mesh = units[(*first)->unit].mesh;
    const auto is_on_mesh = [&](const Site* site) { return same_groups(units[site->unit].mesh, mesh); };
    const auto others = std::stable_partition(first, products.end(), is_on_mesh);
    keep_worthwhile({std::exchange(first, others), others}, units, collectives);
  }
}

}  // namespace shoal::fsdp
