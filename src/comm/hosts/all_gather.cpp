// All-gather inside the host, recursive doubling along each lane, all-gather inside the host. Cost, with h hosts and
// b bytes in all: the agreement, then log2 h hops in which a host receives b (h - 1) / h in all. A host with a guest
// also sends it b. Every byte is received straight into the output.

#include <array>

#include "comm/choice.hpp"
#include "comm/hosts/cluster.hpp"

namespace shoal::comm {
namespace {

class LaneGather {
 public:
  LaneGather(Cluster& cluster, Watch& watch, const ByteStreams& outputs)
      : cluster_(cluster), topology_(cluster.topology), watch_(watch), outputs_(outputs) {}

  void run() {
    const int host = cluster_.my_host;
    if (topology_.is_guest(host)) {
      swap(cluster_.counterpart_on(host - 1), {host, host + 1}, {});
      swap(cluster_.counterpart_on(host - 1), {}, all_but(host));
      return;
    }
    if (topology_.has_guest(host)) swap(cluster_.counterpart_on(host + 1), {}, {host + 1, host + 2});
    for (int distance = 1; distance < topology_.nodes(); distance *= 2) {
      const int partner = cluster_.my_node ^ distance;
      swap(cluster_.counterpart_in(partner), known_to(cluster_.my_node, distance), known_to(partner, distance));
    }
    if (topology_.has_guest(host)) swap(cluster_.counterpart_on(host + 1), all_but(host + 1), {});
  }

  /// Opens a stream of a lane's blocks from all other hosts.
  void add_remote(ByteStreams& streams, int lane) const { add(streams, lane, all_but(cluster_.my_host)); }

 private:
  struct Hosts {
    int first = 0;
    int last = 0;
    int except = -1;
  };

  Hosts all_but(int host) const { return {0, topology_.hosts(), host}; }

  Hosts known_to(int node, int distance) const {
    const int first = node / distance * distance;
    return {topology_.first_host(first), topology_.first_host(first + distance)};
  }

  void add(ByteStreams& streams, int lane, Hosts hosts) const {
    streams.open();
    topology_.for_each_in_lane(lane, hosts.first, hosts.last, [&](int member) {
      if (topology_.host_of(member) != hosts.except) streams.add(outputs_[member]);
    });
  }

  void swap(int member, Hosts out, Hosts in) {
    ByteStreams& streams = cluster_.legs;
    streams.clear();
    add(streams, cluster_.position(), out);
    add(streams, cluster_.position(), in);
    // Both sides know which messages are empty, and leave them out.
    const std::array legs = {send_to(member, streams[0]), receive_from(member, streams[1])};
    std::span<const Leg> needed = legs;
    if (streams.bytes(0) == 0) needed = needed.subspan(1);
    if (streams.bytes(1) == 0) needed = needed.first(needed.size() - 1);
    cluster_.exchanger.exchange(watch_, needed);
  }

  Cluster& cluster_;
  const Topology& topology_;
  Watch& watch_;
  const ByteStreams& outputs_;
};

/// Each rank's bytes, with zeros in the others' places, combine by "or" into the whole output.
void gather_on_agreement(Cluster& cluster, Watch& watch, ByteStream input, const ByteStreams& outputs) {
  std::size_t before = 0;
  for (int member = 0; member < cluster.me; ++member) before += outputs.bytes(member);
  ByteStreams& padded = cluster.legs;
  padded.clear();
  padded.open();
  padded.add({nullptr, before});
  padded.add(input);
  padded.add({nullptr, bytes_in(outputs.all()) - padded.bytes(0)});
  const Extent whole = agree(cluster, watch, padded[0], Stages(kOverlay));
  Cursor target(outputs.all());
  cluster.host.kernels.unpack(target, whole.data, whole.bytes);
}

}  // namespace

void gather_by_doubling(Cluster& cluster, Watch& watch, ByteStream input, const ByteStreams& outputs) {
  ByteStreams& local = cluster.local;
  local.clear();
  for (const int member : cluster.topology.members_on(cluster.my_host)) {
    local.open();
    local.add(outputs[member]);
  }
  all_gather(cluster.host, watch, input, local);

  LaneGather lanes(cluster, watch, outputs);
  if (cluster.speaks_for_lane()) lanes.run();

  if (cluster.host.channel.size() == 1) return;
  local.clear();
  for (int lane = 0; lane < cluster.host.channel.size(); ++lane) lanes.add_remote(local, lane);
  all_gather(cluster.host, watch, local[cluster.position()], local);
}

void all_gather(Cluster& cluster, Watch& watch, ByteStream input, const ByteStreams& outputs) {
  if (ride_on_agreement(bytes_in(outputs.all()), 1, cluster.topology.hosts(), cluster.host.chunk_bytes)) {
    gather_on_agreement(cluster, watch, input, outputs);
    return;
  }
  agree(cluster, watch);
  gather_by_doubling(cluster, watch, input, outputs);
}

}  // namespace shoal::comm
