// Recursive doubling between the hosts' first ranks. Cost, with h hosts and b bytes: two steps inside the host, and
// log2 h hops of b bytes, or two more if h is not a power of two.

#include "comm/hosts/cluster.hpp"

namespace shoal::comm {
namespace {

void sum_between_hosts(Cluster& cluster, Watch& watch, const Extent& totals, const Formula& formula) {
  const Topology& topology = cluster.topology;
  const Extent incoming = cluster.incoming.take(totals.bytes);
  const ByteStream mine(&totals, 1);
  const ByteStream theirs(&incoming, 1);
  // Every hop is two-way, if need be with an empty message, so each rank's entry is seen by another at once.
  const auto hop = [&](int member, ByteStream out, ByteStream in) {
    cluster.exchanger.exchange(watch, {send_to(member, out), receive_from(member, in)});
    watch.health().history().note_message_from(member);
  };

  if (topology.is_guest(cluster.my_host)) {
    const int member = cluster.counterpart_on(cluster.my_host - 1);
    hop(member, mine, {});
    cluster.exchanger.exchange(watch, {receive_from(member, mine)});
    return;
  }
  const bool has_guest = topology.has_guest(cluster.my_host);
  if (has_guest) {
    hop(cluster.counterpart_on(cluster.my_host + 1), {}, theirs);
    cluster.combine(formula, mine, theirs, true, mine);
  }
  for (int distance = 1; distance < topology.nodes(); distance *= 2) {
    hop(cluster.counterpart_in(cluster.my_node ^ distance), mine, theirs);
    cluster.combine(formula, mine, theirs, (cluster.my_node & distance) == 0, mine);
  }
  if (has_guest) cluster.exchanger.exchange(watch, {send_to(cluster.counterpart_on(cluster.my_host + 1), mine)});
}

/// Fills `streams` with one for each rank of the host, of which only the first is not empty.
const ByteStreams& only_first(ByteStreams& streams, int ranks, ByteStream first) {
  streams.clear();
  streams.open();
  streams.add(first);
  while (streams.size() < ranks) streams.open();
  return streams;
}

}  // namespace

Extent agree(Cluster& cluster, Watch& watch, ByteStream input, const Stages& stages) {
  const int ranks = cluster.host.channel.size();
  const Extent totals = cluster.partial.take(stages.widen(bytes_in(input)));
  const ByteStream all(&totals, 1);
  const ByteStream mine = cluster.position() == 0 ? all : ByteStream();
  reduce_scatter(cluster.host, watch, only_first(cluster.local, ranks, input), mine, stages.inside);
  if (cluster.position() == 0) sum_between_hosts(cluster, watch, totals, stages.between);
  if (ranks > 1) all_gather(cluster.host, watch, mine, only_first(cluster.local, ranks, all));
  return totals;
}

void agree(Cluster& cluster, Watch& watch) { agree(cluster, watch, {}, Stages(Recipe{})); }

}  // namespace shoal::comm
