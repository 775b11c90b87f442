// All-gather inside the host, along each lane's routes backwards, and inside the host again, pipelined by window.
// Cost, with h hosts and b bytes in all: the agreement, then one hop for each level, in which a host sends and receives
// b (h - 1) / h in all. Between unequal hosts there is a hop more, and no link carries more than b.

#include "comm/choice.hpp"
#include "comm/hosts/lane_gatherer.hpp"

namespace shoal::comm {
namespace {

/// Each rank's bytes, with zeros in the others' places, combine by "or" into the whole output.
void gather_on_agreement(Cluster& cluster, Watch& watch, ByteStream input, const ByteStreams& outputs) {
  std::size_t before = 0;
  for (int member = 0; member < cluster.me; ++member) before += outputs.bytes(member);
  ByteStreams& padded = cluster.other;
  padded.clear();
  padded.open();
  padded.add({nullptr, before});
  padded.add(input);
  padded.add({nullptr, bytes_in(outputs.all()) - padded.bytes(0)});
  const Extent whole = agree(cluster, watch, padded[0], Formulas(kOverlay));
  Cursor source({&whole, 1});
  for (int member = 0; member < outputs.size(); ++member) {
    Cursor own(input);
    Cursor target(outputs[member]);
    // What is in place already is not written, since the root of a broadcast may pass constant memory.
    cluster.host.kernels.copy(target, member == cluster.me ? own : source, outputs.bytes(member));
    if (member == cluster.me) source.skip(outputs.bytes(member));
  }
}

}  // namespace

void gather_inside_host(Cluster& cluster, Watch& watch, ByteStream input, const ByteStreams& outputs) {
  ByteStreams& local = cluster.local;
  local.clear();
  for (const int member : cluster.topology.members_on(cluster.my_host)) {
    local.open();
    local.add(outputs[member]);
  }
  all_gather(cluster.host, watch, input, local);
}

void gather_between_hosts(Cluster& cluster, Watch& watch, const ByteStreams& outputs, const Routes& routes) {
  const std::size_t windows = cluster.windows_for(bytes_in(outputs.all()), cluster.is_even(outputs));
  WindowCutter cutter(outputs, 1, windows);
  LaneGatherer gatherer(cluster, watch, routes, LaneGatherer::Start::Host);
  cluster.workspace.prepare(LaneGatherer::stages(routes));
  cluster.exchanger.pipeline(watch, windows, LaneGatherer::stages(routes), Pacing::Answered,
                             [&](std::size_t index, int stage, Batch& batch) {
                               if (stage == 0) cutter.cut_next(cluster.workspace.window(index).outputs);
                               gatherer.step(index, stage, batch);
                             });
}

void all_gather(Cluster& cluster, Watch& watch, ByteStream input, const ByteStreams& outputs) {
  if (ride_on_agreement(bytes_in(outputs.all()), 1, cluster.topology.hosts(), cluster.host.chunk_bytes)) {
    gather_on_agreement(cluster, watch, input, outputs);
    return;
  }
  agree(cluster, watch);
  gather_inside_host(cluster, watch, input, outputs);
  gather_between_hosts(cluster, watch, outputs, cluster.routes_for(outputs));
}

}  // namespace shoal::comm
