// What each host sends and receives in a large call, counted without processes.

#include "comm/hosts/routes.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <random>
#include <set>

#include "comm/hosts/shares.hpp"

namespace shoal::comm::test {
namespace {

std::vector<Routes> routes_of_all(int hosts, Fan fan) {
  std::vector<int> places(hosts);
  std::iota(places.begin(), places.end(), 0);
  const Topology topology(places);
  std::vector<Routes> all;
  all.reserve(hosts);
  for (const int host : places) all.push_back(plan_routes(topology, host, fan));
  return all;
}

struct Load {
  std::size_t received = 0;  // Blocks.
  std::size_t peers = 0;
};

/// Checks that the hosts' routes fit together and send no block twice, and gives the highest load.
Load heaviest_load(const std::vector<Routes>& all) {
  Load most;
  for (int host = 0; host < std::ssize(all); ++host) {
    std::multiset<int> sent;
    std::set<int> peers;
    std::size_t received = 0;
    for (std::size_t depth = 0; depth < all[host].size(); ++depth) {
      const Level& level = all[host][depth];
      std::size_t taken_here = 0;
      for (const Level::Trade& trade : level.trades) {
        const std::vector<Level::Trade>& theirs = all[trade.host][depth].trades;
        const auto back = std::ranges::find(theirs, host, &Level::Trade::host);
        std::vector<int> taken;
        for (const int at : trade.taken) taken.push_back(level.kept[at]);
        EXPECT_TRUE(back != theirs.end() && back->given == taken && back->branch == level.my_branch);
        sent.insert(trade.given.begin(), trade.given.end());
        peers.insert(trade.host);
        taken_here += taken.size();
      }
      EXPECT_EQ(taken_here, level.kept.size() * (level.branches - 1));
      received += taken_here;
    }
    EXPECT_EQ(all[host].back().kept, std::vector{host});
    EXPECT_EQ(sent.size(), all.size() - 1);
    EXPECT_EQ(std::set(sent.begin(), sent.end()).size(), all.size() - 1);
    most = {std::max(most.received, received), std::max(most.peers, peers.size())};
  }
  return most;
}

TEST(Routing, WideRoutesLoadAllLinksEvenly) {
  for (int hosts = 2; hosts <= 520; hosts += hosts < 20 ? 1 : hosts / 3) {
    SCOPED_TRACE(hosts);
    const Load load = heaviest_load(routes_of_all(hosts, Fan::Wide));
    EXPECT_LE(load.received, hosts <= 64 ? hosts - 1 : hosts * 115 / 100);
    EXPECT_LE(load.peers, 96);
  }
}

TEST(Routing, NarrowRoutesHaveFewHopsAndPeers) {
  for (int hosts = 2; hosts <= 130; hosts += hosts < 33 ? 1 : 19) {
    SCOPED_TRACE(hosts);
    const std::vector<Routes> all = routes_of_all(hosts, Fan::Narrow);
    const Load load = heaviest_load(all);
    const std::size_t rounds = std::bit_width(all.size()) - 1;
    const bool even = std::has_single_bit(all.size());
    EXPECT_EQ(all[0].size(), rounds);
    EXPECT_LE(load.received, even ? hosts - 1 : hosts * 3 / 2);
    EXPECT_LE(load.peers, even ? rounds : 3 * rounds);
  }
}

TEST(Routing, DelegationsKeepEveryLinkNearItsBound) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 2000; ++trial) {
    std::vector<std::size_t> owned(2 + random() % 20);
    for (std::size_t& count : owned) count = trial % 3 == 0 ? 0 : 10'000 * (random() % 8) + random() % 100;
    owned[random() % owned.size()] += 10'000 << (random() % 8);
    Shares shares;
    shares.plan(owned, true);

    std::vector<std::size_t> blocks(owned.size());
    std::vector<std::size_t> delegated(owned.size());
    for (const Shares::Delegation& delegation : shares.delegations()) {
      ASSERT_EQ(delegation.begin, shares.kept_by(delegation.owner) + delegated[delegation.owner]);
      delegated[delegation.owner] += delegation.count;
      blocks[delegation.helper] += delegation.count;
    }
    const std::size_t total = std::reduce(owned.begin(), owned.end());
    // The host that owns least has to send all the rest.
    const std::size_t bound = total - std::ranges::min(owned);
    for (int host = 0; host < std::ssize(owned); ++host) {
      ASSERT_EQ(shares.kept_by(host) + delegated[host], owned[host]);
      const std::size_t received = (owned.size() - 1) * (shares.kept_by(host) + blocks[host]) + delegated[host];
      EXPECT_LE(std::max(received, total - shares.kept_by(host)), bound + bound / 20) << "trial " << trial;
    }
  }
}

}  // namespace
}  // namespace shoal::comm::test
