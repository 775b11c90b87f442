// All-gather inside the host, along each lane's routes backwards, and inside the host again, pipelined by window.
// Cost, with h hosts and b bytes in all: the agreement, then one hop for each level, in which a host sends and receives
// b (h - 1) / h in all. Between unequal hosts there is a hop more, and no link carries more than b.
//
// Where the ranks of a host share the outputs, both all-gathers inside it fall away, and one step takes their place.

#include "comm/choice.hpp"
#include "comm/hosts/lane_gatherer.hpp"

namespace shoal::comm {
namespace {

/// Each rank's bytes, with zeros in the others' places, combine by "or" into the whole output.
Extent gather_on_agreement(Cluster& cluster, Watch& watch, ExtentList input, const ExtentLists& outputs) {
  std::size_t before = 0;
  for (int member = 0; member < cluster.me; ++member) before += outputs.bytes(member);
  ExtentLists& padded = cluster.other;
  padded.clear();
  padded.open();
  padded.add({nullptr, before});
  padded.add(input);
  padded.add({nullptr, bytes_in(outputs.all()) - padded.bytes(0)});
  return agree(cluster, watch, padded[0], Formulas(kOverlay));
}

/// Copies out of `whole` the lists of the members that are `wanted`.
template <class Wanted>
void copy_lists(const Cluster& cluster, Extent whole, const ExtentLists& outputs, Wanted wanted) {
  for (int member = 0; member < outputs.size(); whole.data += outputs.bytes(member++)) {
    Cursor target(outputs[member]);
    if (wanted(member)) cluster.host.kernels.unpack(target, whole.data, outputs.bytes(member));
  }
}

bool gather_rides_on_agreement(const Cluster& cluster, const ExtentLists& outputs) {
  return ride_on_agreement(bytes_in(outputs.all()), 1, cluster.topology.hosts(), cluster.host.chunk_bytes);
}

}  // namespace

void gather_inside_host(Cluster& cluster, Watch& watch, ExtentList input, const ExtentLists& outputs) {
  ExtentLists& local = cluster.local;
  local.clear();
  for (const int member : cluster.topology.members_on(cluster.my_host)) local.open().add(outputs[member]);
  all_gather(cluster.host, watch, input, local);
}

void all_gather(Cluster& cluster, Watch& watch, ExtentList input, const ExtentLists& outputs) {
  if (gather_rides_on_agreement(cluster, outputs)) {
    const Extent whole = gather_on_agreement(cluster, watch, input, outputs);
    copy_lists(cluster, whole, outputs, [&](int member) { return member != cluster.me; });
    // What is in place already is not written, since the root of a broadcast may pass constant memory.
    cluster.host.kernels.copy(outputs[cluster.me], input);
    return;
  }
  agree(cluster, watch);
  gather_inside_host(cluster, watch, input, outputs);
  gather_between_hosts(cluster, watch, outputs, cluster.routes_for(outputs));
}

void all_gather_shared(Cluster& cluster, Watch& watch, const ExtentLists& outputs) {
  if (gather_rides_on_agreement(cluster, outputs)) {
    const Extent whole = gather_on_agreement(cluster, watch, outputs[cluster.me], outputs);
    const auto is_remote = [&](int member) { return cluster.topology.host_of(member) != cluster.my_host; };
    if (cluster.position() == 0) copy_lists(cluster, whole, outputs, is_remote);
  } else {
    agree(cluster, watch);
    gather_between_hosts(cluster, watch, outputs, cluster.routes_for(outputs), LaneGatherer::Start::Shared);
  }
  // No rank reads the outputs, or changes its own, while a lane leader of its host is still at work on them.
  cluster.host.channel.step(watch);
}

}  // namespace shoal::comm
