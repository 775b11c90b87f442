#pragma once

#include <cstddef>
#include <vector>

#include "comm/hosts/exchange.hpp"
#include "comm/hosts/topology.hpp"
#include "comm/shm/host.hpp"

/// The collectives of a group that spans hosts, one to a file. Streams are indexed by member.
namespace shoal::comm {

struct Cluster {
  Cluster(const Topology& topology, Host& host, Messenger& messenger, int me)
      : topology(topology),
        host(host),
        exchanger(messenger),
        me(me),
        my_host(topology.host_of(me)),
        my_node(topology.node_of(my_host)) {}

  /// This rank's position on its host, which is the lane that it speaks for, if any.
  int position() const { return host.channel.rank(); }
  bool speaks_for_lane() const { return position() < topology.lanes(); }
  int counterpart_on(int other_host) const { return topology.members_on(other_host)[position()]; }
  int counterpart_in(int node) const { return counterpart_on(topology.first_host(node)); }

  /// Combines this rank's partial results with those of another, the lower one's first.
  void combine(const Formula& formula, ByteStream mine, ByteStream theirs, bool mine_is_lower, ByteStream output) {
    pair.clear();
    for (const ByteStream operand : {mine_is_lower ? mine : theirs, mine_is_lower ? theirs : mine}) {
      pair.open();
      pair.add(operand);
    }
    Cursor target(output);
    host.kernels.reduce(formula, pair, nullptr, target);
  }

  /// Turns complete sums into the output.
  void finish(const Formula& formula, Extent totals, ByteStream output) {
    pair.clear();
    pair.open();
    pair.add(totals);
    Cursor target(output);
    host.kernels.reduce(formula, pair, nullptr, target);
  }

  const Topology& topology;
  Host& host;
  Exchanger exchanger;
  int me;
  int my_host;
  int my_node;

  // Working space, kept so that a steady call allocates nothing.
  Scratch partial;
  Scratch incoming;
  Scratch unwanted;
  ByteStreams window;
  ByteStreams results;
  ByteStreams local;
  ByteStreams legs;
  ByteStreams pair;
};

/// The three parts of a reduction that spans hosts. Together they round exactly as the whole would.
struct Stages {
  explicit Stages(const Recipe& whole)
      : accumulator(accumulator_of(whole.formula.input, whole.formula.op)),
        inside{{whole.formula.input, accumulator, whole.formula.op}, whole.premultiply},
        between{accumulator, accumulator, whole.formula.op},
        last{accumulator, whole.formula.output, whole.formula.op, whole.formula.divisor, whole.formula.scale} {}

  /// The size of the partial results for `bytes` of input.
  std::size_t widen(std::size_t bytes) const { return bytes / size_of(inside.formula.input) * size_of(accumulator); }

  DataType accumulator;
  Recipe inside;
  Formula between;
  Formula last;
};

/// Combines buffers of which all but one hold zeros at each place.
inline constexpr Recipe kOverlay{{DataType::UInt8, DataType::UInt8, ReduceOp::BitOr}};

/// Opens every call, along one pattern whatever the call is, so that ranks which disagree still meet. It returns only
/// once all members have entered with the same signature. On the way it sums `input`, which may be empty, and gives
/// the totals, which last until the next call.
Extent agree(Cluster& cluster, Watch& watch, ByteStream input, const Stages& stages);
void agree(Cluster& cluster, Watch& watch);

/// These are whole calls, which begin with the agreement.
void all_gather(Cluster& cluster, Watch& watch, ByteStream input, const ByteStreams& outputs);
void broadcast(Cluster& cluster, Watch& watch, ByteStream input, const ByteStreams& outputs);
void reduce_scatter(Cluster& cluster, Watch& watch, const ByteStreams& inputs, ByteStream output, const Recipe& recipe);
/// A rank that does not want the result, as in a reduce, gives an output with null data.
void all_reduce(Cluster& cluster, Watch& watch, Extent input, Extent output, const Recipe& recipe);

/// These are parts of calls, for after the agreement.
void gather_by_doubling(Cluster& cluster, Watch& watch, ByteStream input, const ByteStreams& outputs);
void scatter_by_halving(Cluster& cluster, Watch& watch, const ByteStreams& inputs, ByteStream output,
                        const Stages& stages);
void exchange_with_all(Cluster& cluster, Watch& watch, const ByteStreams& inputs, const ByteStreams& outputs);

}  // namespace shoal::comm
