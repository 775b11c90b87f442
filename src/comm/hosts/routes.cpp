#include "comm/hosts/routes.hpp"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <utility>

namespace shoal::comm {
namespace {

constexpr int kMostHostsInOneLevel = 64;
constexpr int kBitsInWideLevel = 5;

/// How many nodes each level joins in all, from the top down.
std::vector<int> spans_of(const Topology& topology, Fan fan) {
  int bits = std::countr_zero(static_cast<unsigned>(topology.nodes()));
  int levels = bits;
  // The lowest level has up to two hosts for each node, so it counts a bit more.
  if (fan == Fan::Wide) levels = topology.hosts() <= kMostHostsInOneLevel ? 1 : bits / kBitsInWideLevel + 1;
  std::vector<int> spans;
  for (; levels > 0; --levels) {
    spans.push_back(1 << bits);
    bits -= (bits + levels - 1) / levels;
  }
  return spans;
}

/// The holders of all blocks in one branch, given their holders `above`, in the joined branch. A host keeps what it
/// holds above. The other blocks are dealt out evenly, in the order of `line`.
std::vector<int> holders_in(int first, int last, const std::vector<int>& above, const std::vector<int>& line) {
  const auto blocks = std::ssize(above);
  const int hosts = last - first;
  const auto inside = [&](int host) { return host >= first && host < last; };
  std::vector<std::int64_t> room(hosts);
  for (int index = 0; index < hosts; ++index) room[index] = (index + 1) * blocks / hosts - index * blocks / hosts;
  for (const int host : above) {
    if (inside(host)) --room[host - first];
  }
  std::vector<int> holders = above;
  int next = 0;
  for (const int block : line) {
    if (inside(above[block])) continue;
    while (room[next] <= 0) ++next;
    --room[next];
    holders[block] = first + next;
  }
  return holders;
}

/// Plans the level whose branches begin at the hosts `starts`, which ends with one more, and moves `holders` down to
/// the branch of `me`.
Level descend(const std::vector<int>& starts, int me, std::vector<int>& holders) {
  const int hosts = static_cast<int>(holders.size());
  const auto branch_of = [&](int host) {
    return static_cast<int>(std::ranges::upper_bound(starts, host) - starts.begin()) - 1;
  };
  // Blocks line up by how far into its branch their holder is, so a host trades with few hosts of each other branch.
  std::vector<int> line(hosts);
  std::iota(line.begin(), line.end(), 0);
  std::ranges::stable_sort(line, {}, [&](int block) {
    const int branch = branch_of(holders[block]);
    return (2 * std::int64_t{holders[block] - starts[branch]} + 1) * hosts / (starts[branch + 1] - starts[branch]);
  });

  Level level{.branches = static_cast<int>(starts.size()) - 1, .my_branch = branch_of(me)};
  for (int block = 0; block < hosts; ++block) {
    if (holders[block] == me) level.kept.push_back(block);
  }
  std::map<int, Level::Trade> by_distance;
  const auto trade_with = [&](int host) -> Level::Trade& {
    return by_distance.try_emplace((host - me + hosts) % hosts, Level::Trade{host, branch_of(host)}).first->second;
  };
  std::vector<int> mine;
  for (int branch = 0; branch < level.branches; ++branch) {
    std::vector<int> below = holders_in(starts[branch], starts[branch + 1], holders, line);
    if (branch == level.my_branch) {
      mine = std::move(below);
      continue;
    }
    for (int at = 0; at < std::ssize(level.kept); ++at) trade_with(below[level.kept[at]]).taken.push_back(at);
  }
  for (int block = 0; block < hosts; ++block) {
    if (mine[block] == me && holders[block] != me) trade_with(holders[block]).given.push_back(block);
  }
  for (auto& [distance, trade] : by_distance) level.trades.push_back(std::move(trade));
  holders = std::move(mine);
  return level;
}

}  // namespace

Routes plan_routes(const Topology& topology, int host, Fan fan) {
  const std::vector<int> spans = spans_of(topology, fan);
  std::vector<int> holders(topology.hosts());
  std::iota(holders.begin(), holders.end(), 0);
  Routes routes;
  for (std::size_t depth = 0; depth < spans.size(); ++depth) {
    const int first = topology.node_of(host) / spans[depth] * spans[depth];
    const int last = first + spans[depth];
    std::vector<int> starts;
    if (depth + 1 < spans.size()) {
      for (int node = first; node <= last; node += spans[depth + 1]) starts.push_back(topology.first_host(node));
    } else {
      for (int leaf = topology.first_host(first); leaf <= topology.first_host(last); ++leaf) starts.push_back(leaf);
    }
    routes.insert(routes.begin(), descend(starts, host, holders));
  }
  return routes;
}

}  // namespace shoal::comm
