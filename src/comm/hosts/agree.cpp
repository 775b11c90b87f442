// Recursive doubling between the hosts' first ranks. Cost, with h hosts and b bytes: two steps inside the host, and
// log2 h hops of b bytes, or two more if h is not a power of two.

#include "comm/hosts/cluster.hpp"

namespace shoal::comm {
namespace {

void sum_between_hosts(Cluster& cluster, Watch& watch, const Extent& totals, const Formula& formula) {
  const Topology& topology = cluster.topology;
  const Extent incoming = cluster.incoming.take(totals.bytes);
  const ExtentList mine(&totals, 1);
  const ExtentList theirs(&incoming, 1);
  // Every hop is two-way, if need be with an empty message, so each rank's entry is seen by another at once.
  const auto hop = [&](int member, ExtentList out, ExtentList in) { cluster.exchanger.swap(watch, member, &out, &in); };

  if (topology.is_folded(cluster.my_host)) {
    const int member = cluster.counterpart_on(cluster.my_host - 1);
    hop(member, mine, {});
    cluster.exchanger.swap(watch, member, nullptr, &mine);
    return;
  }
  const bool has_folded_host = topology.has_folded_host(cluster.my_host);
  if (has_folded_host) {
    hop(cluster.counterpart_on(cluster.my_host + 1), {}, theirs);
    cluster.combine(formula, {mine, theirs}, mine);
  }
  for (int distance = 1; distance < topology.nodes(); distance *= 2) {
    hop(cluster.counterpart_in(cluster.my_node ^ distance), mine, theirs);
    const bool lower = (cluster.my_node & distance) == 0;
    cluster.combine(formula, {lower ? mine : theirs, lower ? theirs : mine}, mine);
  }
  if (has_folded_host) cluster.exchanger.swap(watch, cluster.counterpart_on(cluster.my_host + 1), &mine, nullptr);
}

/// Fills `lists` with one for each rank of the host, of which only the first is not empty.
const ExtentLists& only_first(ExtentLists& lists, int ranks, ExtentList first) {
  lists.clear();
  lists.open().add(first);
  while (lists.size() < ranks) lists.open();
  return lists;
}

}  // namespace

Extent agree(Cluster& cluster, Watch& watch, ExtentList input, const Formulas& formulas) {
  const int ranks = cluster.host.channel.size();
  const Extent totals = cluster.partial.take(formulas.widen(bytes_in(input)));
  const ExtentList all(&totals, 1);
  const ExtentList mine = cluster.position() == 0 ? all : ExtentList();
  reduce_scatter(cluster.host, watch, only_first(cluster.local, ranks, input), mine, formulas.inside);
  if (cluster.position() == 0) sum_between_hosts(cluster, watch, totals, formulas.between);
  if (ranks > 1) all_gather(cluster.host, watch, mine, only_first(cluster.local, ranks, all));
  return totals;
}

void agree(Cluster& cluster, Watch& watch) { agree(cluster, watch, {}, Formulas(WeightedFormula{})); }

// Where every host has one rank, a host's sum is that rank's input, and can be widened after it has travelled. Not so
// once it has been multiplied, which each rank decides for itself.
DataType agree_to_reduce(Cluster& cluster, Watch& watch, const Formulas& formulas) {
  if (formulas.accumulator == formulas.input() || cluster.topology.hosts() < watch.health().members().size()) {
    agree(cluster, watch);
    return formulas.accumulator;
  }
  auto multiplies = static_cast<std::byte>(formulas.inside.premultiply != 1.0);
  const Extent vote{&multiplies, 1};
  const Extent any = agree(cluster, watch, {&vote, 1}, Formulas(kOverlay));
  return *any.data == std::byte{0} ? formulas.input() : formulas.accumulator;
}

}  // namespace shoal::comm
