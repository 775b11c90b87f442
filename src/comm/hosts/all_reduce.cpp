// A small all-reduce rides on the agreement. A large one is a reduce-scatter to the lanes' leaders and an
// all-gather from them, in one pipeline. Cost, with h hosts and b bytes: the agreement, then two hops for each level,
// in which a host sends and receives 2 b (h - 1) / h in all.

#include "comm/choice.hpp"
#include "comm/hosts/lane_gatherer.hpp"
#include "comm/hosts/lane_reducer.hpp"

namespace shoal::comm {
namespace {

/// Fills `blocks` with one list for each member, which together cover `whole`.
void cut_into_blocks(const Topology& topology, int members, Extent whole, ExtentLists& blocks) {
  const std::size_t owners = static_cast<std::size_t>(topology.hosts()) * topology.lanes();
  const std::size_t block = round_up((whole.bytes + owners - 1) / owners, 64);
  Cursor cursor({&whole, 1});
  blocks.clear();
  for (int member = 0; member < members; ++member) {
    blocks.open();
    if (member <= topology.members_on(topology.host_of(member))[topology.lanes() - 1]) blocks.add(cursor, block);
  }
}

}  // namespace

void all_reduce(Cluster& cluster, Watch& watch, Extent input, Extent output, const WeightedFormula& weighted) {
  const Formulas formulas(weighted);
  const Topology& topology = cluster.topology;
  if (ride_on_agreement(formulas.widen(input.bytes), 2, topology.hosts(), cluster.host.chunk_bytes)) {
    const Extent totals = agree(cluster, watch, {&input, 1}, formulas);
    if (output.data) cluster.combine(formulas.last, {{&totals, 1}}, {&output, 1});
    return;
  }
  const DataType leaf = agree_to_reduce(cluster, watch, formulas);

  const int members = watch.health().members().size();
  const Routes& routes = cluster.routes_for(input.bytes, true);
  const std::size_t windows =
      cluster.windows_for(formulas.widen(input.bytes) * all_reduce_window_parts(topology.hosts()), true);
  const std::size_t piece = round_up((input.bytes + windows - 1) / windows, 64);
  LaneReducer reducer(cluster, watch, routes, formulas, leaf, false);
  LaneGatherer gatherer(cluster, watch, routes, LaneGatherer::Start::Leaders);
  const int levels = static_cast<int>(routes.size());
  Cursor source({&input, 1});
  // With nothing delegated, the gather's first two stages can follow at once on the last sum.
  const auto step = [&](std::size_t index, int stage, Batch& batch) {
    if (stage == 0) {
      Window& window = cluster.workspace.window(index);
      const Extent next = source.take(piece);
      const bool wanted = output.data && next.bytes > 0;
      cut_into_blocks(topology, members, next, window.inputs);
      cut_into_blocks(topology, members,
                      wanted ? Extent{output.data + index * piece, next.bytes} : window.unwanted.take(next.bytes),
                      window.outputs);
    }
    if (stage <= levels) reducer.step(index, stage, batch);
    if (stage == levels) gatherer.step(index, 0, batch);
    if (stage >= levels) gatherer.step(index, stage - levels + 1, batch);
  };
  cluster.workspace.prepare(2 * levels + 1);
  cluster.exchanger.pipeline(watch, windows, 2 * levels + 1, Pacing::Answered, step);
}

}  // namespace shoal::comm
