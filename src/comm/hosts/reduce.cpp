// A reduce-scatter in which the root owns everything, so the other hosts sum equal parts and hand it the totals. Cost,
// with b bytes: the agreement, then two hops in which no link carries more than b. Where the routes have several levels
// it is an all-reduce whose result the others drop, and a host sends less than 2 b.

#include "comm/hosts/cluster.hpp"

namespace shoal::comm {

void reduce(Cluster& cluster, Watch& watch, const ExtentLists& inputs, const ExtentLists& output,
            const WeightedFormula& weighted) {
  if (inputs.all().empty() || cluster.routes_for(inputs).size() == 1) {
    reduce_scatter(cluster, watch, inputs, output, weighted);
    return;
  }
  all_reduce(cluster, watch, inputs.all().front(), output.all().empty() ? Extent() : output.all().front(), weighted);
}

}  // namespace shoal::comm
