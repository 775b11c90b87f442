// Reduce-scatter inside the host, then recursive halving along each lane. Cost, with h hosts and b bytes in all: the
// agreement, then for each window log2 h hops in which a host sends b (h - 1) / h in all. A guest sends b.

#include <algorithm>

#include "comm/choice.hpp"
#include "comm/hosts/cluster.hpp"

namespace shoal::comm {
namespace {

/// The tree combines neighbouring nodes first, so the first halving separates even nodes from odd ones. Laying the
/// nodes' blocks out in bit-reversed order makes every half contiguous.
int node_in_place(int place, int nodes) {
  int node = 0;
  for (int bit = 1; bit < nodes; bit *= 2) node = 2 * node + ((place & bit) != 0 ? 1 : 0);
  return node;
}

class LaneScatter {
 public:
  LaneScatter(Cluster& cluster, Watch& watch, const ByteStreams& inputs, ByteStream output, const Stages& stages)
      : cluster_(cluster),
        topology_(cluster.topology),
        watch_(watch),
        inputs_(inputs),
        output_(output),
        stages_(stages) {}

  void run() {
    sum_inside_host();
    const bool finished = cluster_.speaks_for_lane() && sum_along_lane();
    if (!finished) deliver();
  }

 private:
  /// Bytes of partial results, in the lane's layout.
  struct PartialBytes {
    std::size_t begin = 0;
    std::size_t end = 0;
  };

  std::size_t bytes_for(int first_host, int last_host) const {
    std::size_t bytes = 0;
    topology_.for_each_in_lane(cluster_.position(), first_host, last_host,
                               [&](int member) { bytes += inputs_.bytes(member); });
    return stages_.widen(bytes);
  }

  std::size_t bytes_in_places(int first, int last) const {
    std::size_t bytes = 0;
    for (int place = first; place < last; ++place) {
      const int node = node_in_place(place, topology_.nodes());
      bytes += bytes_for(topology_.first_host(node), topology_.first_host(node + 1));
    }
    return bytes;
  }

  PartialBytes range_of(int host) const {
    const int node = topology_.node_of(host);
    const std::size_t begin =
        bytes_in_places(0, node_in_place(node, topology_.nodes())) + bytes_for(topology_.first_host(node), host);
    return {begin, begin + bytes_for(host, host + 1)};
  }

  Extent partial(PartialBytes range) const { return {partial_.data + range.begin, range.end - range.begin}; }

  void sum_inside_host() {
    ByteStreams& lanes = cluster_.local;
    lanes.clear();
    for (int lane = 0; lane < cluster_.host.channel.size(); ++lane) {
      lanes.open();
      for (int place = 0; place < topology_.nodes(); ++place) {
        const int node = node_in_place(place, topology_.nodes());
        topology_.for_each_in_lane(lane, topology_.first_host(node), topology_.first_host(node + 1),
                                   [&](int member) { lanes.add(inputs_[member]); });
      }
    }
    partial_ = cluster_.partial.take(stages_.widen(lanes.bytes(cluster_.position())));
    const bool input_is_partial_sum = lanes.size() == 1 && stages_.accumulator == stages_.inside.formula.input &&
                                      stages_.inside.premultiply == 1.0 &&
                                      std::ranges::all_of(lanes.all(), &Extent::data);
    sums_ = input_is_partial_sum ? lanes[0] : ByteStream(&partial_, 1);
    if (!input_is_partial_sum) reduce_scatter(cluster_.host, watch_, lanes, sums_, stages_.inside);
  }

  /// Sends `given` and receives the member's sums for `kept`. Returns this rank's own and the member's.
  std::pair<ByteStream, ByteStream> trade(int member, PartialBytes given, PartialBytes kept) {
    ByteStreams& streams = cluster_.legs;
    streams.clear();
    for (const PartialBytes range : {given, kept}) {
      Cursor cursor(sums_);
      cursor.skip(range.begin);
      streams.open();
      streams.add(cursor, range.end - range.begin);
    }
    streams.open();
    streams.add(cluster_.incoming.take(kept.end - kept.begin));
    cluster_.exchanger.exchange(watch_, {send_to(member, streams[0]), receive_from(member, streams[2])});
    return {streams[1], streams[2]};
  }

  void keep(std::pair<ByteStream, ByteStream> sums, bool mine_is_lower, PartialBytes kept) {
    const Extent result = partial(kept);
    cluster_.combine(stages_.between, sums.first, sums.second, mine_is_lower, {&result, 1});
    sums_ = {&partial_, 1};
  }

  /// Leaves this host's totals in its range of the partial results. Returns true if it wrote the output instead.
  bool sum_along_lane() {
    const int host = cluster_.my_host;
    PartialBytes kept{0, partial_.bytes};
    if (topology_.is_guest(host)) {
      const Extent totals = partial(range_of(host));
      trade(cluster_.counterpart_on(host - 1), kept, {});
      cluster_.exchanger.exchange(watch_, {receive_from(cluster_.counterpart_on(host - 1), {&totals, 1})});
      return false;
    }
    const bool has_guest = topology_.has_guest(host);
    if (has_guest) keep(trade(cluster_.counterpart_on(host + 1), {}, kept), true, kept);

    const bool all_mine = !has_guest && cluster_.host.channel.size() == topology_.lanes();
    int first_place = 0;
    for (int distance = 1, half = topology_.nodes() / 2; half > 0; distance *= 2, half /= 2) {
      const bool lower = (cluster_.my_node & distance) == 0;
      const std::size_t middle = kept.begin + bytes_in_places(first_place, first_place + half);
      const PartialBytes given = lower ? PartialBytes{middle, kept.end} : PartialBytes{kept.begin, middle};
      kept = lower ? PartialBytes{kept.begin, middle} : PartialBytes{middle, kept.end};
      if (!lower) first_place += half;
      const auto sums = trade(cluster_.counterpart_in(cluster_.my_node ^ distance), given, kept);
      if (half == 1 && all_mine) {
        cluster_.combine(stages_.last, sums.first, sums.second, lower, output_);
        return true;
      }
      keep(sums, lower, kept);
    }
    if (has_guest) {
      const Extent totals = partial(range_of(host + 1));
      cluster_.exchanger.exchange(watch_, {send_to(cluster_.counterpart_on(host + 1), {&totals, 1})});
    }
    return false;
  }

  /// Hands the totals to the ranks of this host that speak for no lane, and has each rank write its output.
  void deliver() {
    const std::vector<int>& members = topology_.members_on(cluster_.my_host);
    const int position = cluster_.position();
    const std::size_t my_bytes = stages_.widen(inputs_.bytes(cluster_.me));
    const std::size_t begin = range_of(cluster_.my_host).begin;
    const Extent mine =
        cluster_.speaks_for_lane() ? partial({begin, begin + my_bytes}) : cluster_.incoming.take(my_bytes);
    if (std::ssize(members) > topology_.lanes()) {
      ByteStreams& out = cluster_.local;
      ByteStreams& in = cluster_.legs;
      out.clear();
      in.clear();
      PartialBytes next{0, begin + my_bytes};
      for (int other = 0; other < std::ssize(members); ++other) {
        out.open();
        in.open();
        if (other != position && other % topology_.lanes() == position) {
          next = {next.end, next.end + stages_.widen(inputs_.bytes(members[other]))};
          out.add(partial(next));
        }
        if (other != position && position % topology_.lanes() == other) in.add(mine);
      }
      all_to_all(cluster_.host, watch_, out, in, stages_.widen(inputs_.longest()));
    }
    cluster_.finish(stages_.last, mine, output_);
  }

  Cluster& cluster_;
  const Topology& topology_;
  Watch& watch_;
  const ByteStreams& inputs_;
  ByteStream output_;
  const Stages& stages_;
  Extent partial_;
  ByteStream sums_;  // This rank's sums so far: the input itself, or `partial_`.
};

}  // namespace

void scatter_by_halving(Cluster& cluster, Watch& watch, const ByteStreams& inputs, ByteStream output,
                        const Stages& stages) {
  LaneScatter(cluster, watch, inputs, output, stages).run();
}

void reduce_scatter(Cluster& cluster, Watch& watch, const ByteStreams& inputs, ByteStream output,
                    const Recipe& recipe) {
  const Stages stages(recipe);
  const Topology& topology = cluster.topology;
  if (ride_on_agreement(stages.widen(bytes_in(inputs.all())), 1, topology.hosts(), cluster.host.chunk_bytes)) {
    std::size_t before = 0;
    for (int member = 0; member < cluster.me; ++member) before += inputs.bytes(member);
    const Extent totals = agree(cluster, watch, inputs.all(), stages);
    cluster.finish(stages.last, {totals.data + stages.widen(before), stages.widen(inputs.bytes(cluster.me))}, output);
    return;
  }
  agree(cluster, watch);

  // A window takes the same number of elements from every member's stream.
  const std::size_t input_size = size_of(recipe.formula.input);
  const std::size_t all_lanes = window_bytes(topology.hosts(), cluster.host.chunk_bytes) * topology.lanes();
  const std::size_t count = round_up(all_lanes / size_of(stages.accumulator) / inputs.size() + 1, 16);
  std::vector<Cursor> sources;
  sources.reserve(inputs.size());
  for (int member = 0; member < inputs.size(); ++member) sources.emplace_back(inputs[member]);
  Cursor target(output);
  for (std::size_t offset = 0; offset < inputs.longest(); offset += count * input_size) {
    cluster.window.clear();
    for (Cursor& source : sources) {
      cluster.window.open();
      cluster.window.add(source, count * input_size);
    }
    cluster.results.clear();
    cluster.results.open();
    cluster.results.add(target, count * size_of(recipe.formula.output));
    scatter_by_halving(cluster, watch, cluster.window, cluster.results[0], stages);
  }
}

}  // namespace shoal::comm
