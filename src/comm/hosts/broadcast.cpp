// Cost, with h hosts and b bytes, after the agreement:
// - Large: a pipelined chain of the hosts, in segments of s bytes. It takes h - 1 hops, and the time of b + (h - 2) s
//   on a link.
// - Medium: a scatter, then an all-gather. In these two hops no link carries more than b.
// - Medium, where the routes have several levels: an all-reduce by "or", to which the other ranks contribute zeros. A
//   host sends less than 2 b.

#include "comm/choice.hpp"
#include "comm/hosts/lane_gatherer.hpp"

namespace shoal::comm {
namespace {

/// Has each lane carry an equal part of `data` from the root's host.
void scatter_and_gather(Cluster& cluster, Watch& watch, int first_host, ExtentList data, const Routes& routes) {
  const Topology& topology = cluster.topology;
  const int last_leader = topology.members_on(first_host)[topology.lanes() - 1];
  ExtentLists& parts = cluster.other;
  parts.clear();
  Cursor source(data);
  for (int member = 0; member < watch.health().members().size(); ++member) {
    parts.open();
    if (topology.host_of(member) == first_host && member <= last_leader)
      parts.add(source, round_up(bytes_in(data) / topology.lanes() + 1, 64));
  }
  gather_between_hosts(cluster, watch, parts, routes);
}

/// A window has one segment for each lane. A host receives it in one stage, and passes it on in the next.
void pass_along_chain(Cluster& cluster, Watch& watch, int root, Extent data, std::size_t segment) {
  const int first_host = cluster.topology.host_of(root);
  const int hosts = cluster.topology.hosts();
  const int lanes = cluster.topology.lanes();
  const int next = (cluster.my_host + 1) % hosts;
  const bool is_first = cluster.my_host == first_host;
  const auto segment_of = [&](std::size_t window, int lane) {
    const std::size_t offset = std::min((window * lanes + lane) * segment, data.bytes);
    return Extent{data.data + offset, lane < lanes ? clip(data.bytes, offset, segment) : 0};
  };
  const auto step = [&](std::size_t window, int stage, Batch& batch) {
    if (cluster.leads_lane() && stage == 0 && !is_first) {
      const int before = cluster.counterpart_on((cluster.my_host + hosts - 1) % hosts);
      batch.receive_from(before).add(segment_of(window, cluster.position()));
    }
    if (cluster.leads_lane() && stage == 1 && next != first_host)
      batch.send_to(cluster.counterpart_on(next)).add(segment_of(window, cluster.position()));
    // The root shares a window with its host before the leaders send it. The other hosts share it once it has come.
    if (stage != (is_first ? 0 : 2) || cluster.host.channel.size() == 1) return;
    const std::size_t offset = window * lanes * segment;
    ExtentLists& lists = cluster.local;
    lists.clear();
    for (int position = 0; position < cluster.host.channel.size(); ++position) {
      lists.open();
      if (!is_first) lists.add(segment_of(window, position));
      if (cluster.host.channel.member(position) == root)
        lists.add({data.data + offset, clip(data.bytes, offset, lanes * segment)});
    }
    all_gather(cluster.host, watch, lists[cluster.position()], lists);
  };
  cluster.exchanger.pipeline(watch, (data.bytes + segment * lanes - 1) / (segment * lanes), 3, Pacing::None, step);
}

}  // namespace

void broadcast(Cluster& cluster, Watch& watch, int root, const ExtentLists& outputs) {
  const Topology& topology = cluster.topology;
  const std::size_t bytes = outputs.bytes(root);
  const ExtentList input = cluster.me == root ? outputs[root] : ExtentList();
  if (ride_on_agreement(bytes, 1, topology.hosts(), cluster.host.chunk_bytes)) {
    all_gather(cluster, watch, input, outputs);
    return;
  }
  const Extent data = outputs[root].front();
  const std::size_t segment = chain_segment_bytes(bytes / topology.lanes(), topology.hosts(), cluster.host.chunk_bytes);
  if (segment == 0 && cluster.routes_for(bytes, false).size() > 1) {
    const Extent none{nullptr, bytes};
    all_reduce(cluster, watch, cluster.me == root ? data : none, cluster.me == root ? none : data, kOverlay);
    return;
  }
  agree(cluster, watch);
  if (segment > 0) return pass_along_chain(cluster, watch, root, data, segment);
  if (topology.host_of(root) == cluster.my_host) gather_inside_host(cluster, watch, input, outputs);
  scatter_and_gather(cluster, watch, topology.host_of(root), outputs[root], cluster.routes_for(bytes, false));
}

}  // namespace shoal::comm
