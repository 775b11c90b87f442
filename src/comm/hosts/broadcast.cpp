// Scatter, then all-gather: the root's host lends equal parts to all the others, which spread them. Cost, with b bytes:
// the agreement, then two hops in which no link carries more than b. Where the routes have several levels it is an
// all-reduce by "or" to which the others contribute zeros, and a host sends less than 2 b.

#include "comm/choice.hpp"
#include "comm/hosts/cluster.hpp"

namespace shoal::comm {

void broadcast(Cluster& cluster, Watch& watch, int root, const ByteStreams& outputs) {
  const Topology& topology = cluster.topology;
  const std::size_t bytes = outputs.bytes(root);
  const ByteStream input = cluster.me == root ? outputs[root] : ByteStream();
  if (ride_on_agreement(bytes, 1, topology.hosts(), cluster.host.chunk_bytes)) {
    all_gather(cluster, watch, input, outputs);
    return;
  }
  const Routes& routes = cluster.routes_for(bytes, false);
  if (routes.size() > 1) {
    const Extent data = outputs[root].front();
    const Extent none{nullptr, bytes};
    all_reduce(cluster, watch, cluster.me == root ? data : none, cluster.me == root ? none : data, kOverlay);
    return;
  }
  agree(cluster, watch);
  if (topology.host_of(root) == cluster.my_host) gather_inside_host(cluster, watch, input, outputs);

  // All ranks of the root's host have the data now, so each lane can carry a part.
  const std::vector<int>& senders = topology.members_on(topology.host_of(root));
  ByteStreams& parts = cluster.other;
  parts.clear();
  Cursor source(outputs[root]);
  for (int member = 0; member < outputs.size(); ++member) {
    parts.open();
    if (topology.host_of(member) == topology.host_of(root) && member <= senders[topology.lanes() - 1])
      parts.add(source, round_up(bytes / topology.lanes() + 1, 64));
  }
  gather_between_hosts(cluster, watch, parts, routes);
}

}  // namespace shoal::comm
