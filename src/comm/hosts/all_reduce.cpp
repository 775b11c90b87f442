// A small all-reduce rides on the agreement. A large one is, for each window, a reduce-scatter to the ranks that speak
// for a lane in a node, and an all-gather from them. Cost, with h hosts and b bytes: the agreement, then for each
// window 2 log2 h hops in which a host sends 2 b (h - 1) / h in all. A guest and its host also exchange b.

#include "comm/choice.hpp"
#include "comm/hosts/cluster.hpp"

namespace shoal::comm {
namespace {

/// Fills `blocks` with one stream for each member, which together cover `whole`.
void cut_into_blocks(const Topology& topology, int members, Extent whole, ByteStreams& blocks) {
  const std::size_t owners = static_cast<std::size_t>(topology.nodes()) * topology.lanes();
  const std::size_t block = round_up((whole.bytes + owners - 1) / owners, 64);
  Cursor cursor({&whole, 1});
  blocks.clear();
  for (int member = 0; member < members; ++member) {
    const int host = topology.host_of(member);
    blocks.open();
    if (!topology.is_guest(host) && member <= topology.members_on(host)[topology.lanes() - 1])
      blocks.add(cursor, block);
  }
}

}  // namespace

void all_reduce(Cluster& cluster, Watch& watch, Extent input, Extent output, const Recipe& recipe) {
  const Stages stages(recipe);
  const Topology& topology = cluster.topology;
  if (ride_on_agreement(stages.widen(input.bytes), 2, topology.hosts(), cluster.host.chunk_bytes)) {
    const Extent totals = agree(cluster, watch, {&input, 1}, stages);
    if (output.data) cluster.finish(stages.last, totals, {&output, 1});
    return;
  }
  agree(cluster, watch);

  const int members = watch.health().members().size();
  const std::size_t all_lanes = window_bytes(topology.hosts(), cluster.host.chunk_bytes) * topology.lanes();
  const std::size_t window = all_lanes / size_of(stages.accumulator) * size_of(recipe.formula.input);
  Cursor source({&input, 1});
  for (std::size_t offset = 0; offset < input.bytes; offset += window) {
    const std::size_t bytes = clip(input.bytes, offset, window);
    cut_into_blocks(topology, members, source.take(bytes), cluster.window);
    cut_into_blocks(topology, members, output.data ? Extent{output.data + offset, bytes} : cluster.unwanted.take(bytes),
                    cluster.results);
    scatter_by_halving(cluster, watch, cluster.window, cluster.results[cluster.me], stages);
    gather_by_doubling(cluster, watch, cluster.results[cluster.me], cluster.results);
  }
}

}  // namespace shoal::comm
