// Between few hosts a broadcast is an all-gather to which only the root contributes. That is a binomial tree, whose
// root sends all b bytes log2 h times. Between many it is an all-reduce by "or" to which the others contribute zeros,
// and a host sends less than 2 b however many there are.

#include "comm/choice.hpp"
#include "comm/hosts/cluster.hpp"

namespace shoal::comm {

void broadcast(Cluster& cluster, Watch& watch, ByteStream input, const ByteStreams& outputs) {
  if (outputs.all().empty() || broadcast_along_tree(cluster.topology.hosts())) {
    all_gather(cluster, watch, input, outputs);
    return;
  }
  const Extent data = outputs.all().front();
  all_reduce(cluster, watch, input.empty() ? Extent{nullptr, data.bytes} : data, data, kOverlay);
}

}  // namespace shoal::comm
