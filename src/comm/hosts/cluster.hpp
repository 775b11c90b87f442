#pragma once

#include <array>
#include <cstddef>
#include <initializer_list>

#include "comm/hosts/exchange.hpp"
#include "comm/hosts/formulas.hpp"
#include "comm/hosts/routes.hpp"
#include "comm/hosts/topology.hpp"
#include "comm/hosts/workspace.hpp"
#include "comm/shm/host.hpp"

/// The collectives of a group that spans hosts, one to a file. Lists are indexed by member.
namespace shoal::comm {

struct Cluster {
  Cluster(const Topology& topology, Host& host, Messenger& messenger, int me)
      : topology(topology),
        host(host),
        exchanger(messenger),
        me(me),
        my_host(topology.host_of(me)),
        my_node(topology.node_of(my_host)) {}

  /// This rank's position on its host, which is the lane that it leads, if any.
  int position() const { return host.channel.rank(); }
  bool leads_lane() const { return position() < topology.lanes(); }
  int counterpart_on(int other_host) const { return topology.members_on(other_host)[position()]; }
  int counterpart_in(int node) const { return counterpart_on(topology.first_host(node)); }

  /// Adds to the last of `lists` those of a lane's members on the hosts from `first` up to `last`.
  void add_lane(ExtentLists& lists, const ExtentLists& members, int lane, int first, int last) const {
    topology.for_each_in_lane(lane, first, last, [&](int member) { lists.add(members[member]); });
  }

  /// Whether the hosts own about equal parts of the members' lists.
  bool is_even(const ExtentLists& members) const;
  /// These are for a call of `bytes` in all.
  const Routes& routes_for(std::size_t bytes, bool even);
  const Routes& routes_for(const ExtentLists& members) { return routes_for(bytes_in(members.all()), is_even(members)); }
  std::size_t windows_for(std::size_t bytes, bool even) const;

  /// Reduces one or two lists, in the order given.
  void combine(const Formula& formula, std::initializer_list<ExtentList> operands, ExtentList output);

  const Topology& topology;
  Host& host;
  Exchanger exchanger;
  int me;
  int my_host;
  int my_node;

  // Working space, kept so that a steady call allocates nothing.
  Workspace workspace;
  Scratch partial;
  Scratch incoming;
  ExtentLists local;
  ExtentLists other;

 private:
  std::array<Routes, 2> routes_;  // By Fan, planned on first need.
  ExtentLists operands_;
};

/// Opens every call, along one pattern whatever the call is, so that ranks which disagree still meet. It returns only
/// once all members have entered with the same signature. On the way it sums `input`, which may be empty, and gives
/// the totals, which last until the next call.
Extent agree(Cluster& cluster, Watch& watch, ExtentList input, const Formulas& formulas);
void agree(Cluster& cluster, Watch& watch);
/// Opens a large reduction. Returns the type in which the hosts' own sums travel.
DataType agree_to_reduce(Cluster& cluster, Watch& watch, const Formulas& formulas);

/// These are whole calls, which begin with the agreement.
void all_gather(Cluster& cluster, Watch& watch, ExtentList input, const ExtentLists& outputs);
/// The ranks of a host share `outputs`, and their own lists are in place.
void all_gather_shared(Cluster& cluster, Watch& watch, const ExtentLists& outputs);
void broadcast(Cluster& cluster, Watch& watch, int root, const ExtentLists& outputs);
void reduce_scatter(Cluster& cluster, Watch& watch, const ExtentLists& inputs, const ExtentLists& output,
                    const WeightedFormula& weighted);
void reduce(Cluster& cluster, Watch& watch, const ExtentLists& inputs, const ExtentLists& output,
            const WeightedFormula& weighted);
/// A rank that does not want the result gives an output with null data.
void all_reduce(Cluster& cluster, Watch& watch, Extent input, Extent output, const WeightedFormula& weighted);

/// These are parts of calls, for after the agreement.
void gather_inside_host(Cluster& cluster, Watch& watch, ExtentList input, const ExtentLists& outputs);
void exchange_with_all(Cluster& cluster, Watch& watch, const ExtentLists& inputs, const ExtentLists& outputs);

}  // namespace shoal::comm
