// Who is named when the fault lies in another group, or in one that is still forming.

#include "processes.hpp"

namespace shoal::comm::test {
namespace {

/// A part of a store, so that several groups can form in it at once.
class Corner final : public Store {
 public:
  Corner(Store& whole, std::string name) : whole_(whole), name_(std::move(name)) {}
  void set(const std::string& key, const std::string& value) override { whole_.set(name_ + key, value); }
  std::optional<std::string> try_get(const std::string& key) override { return whole_.try_get(name_ + key); }

 private:
  Store& whole_;
  std::string name_;
};

/// Waits, outside any group, until all of `ranks` have come here.
void meet_in_store(Store& store, const std::string& place, int rank, const std::vector<int>& ranks) {
  store.set(place + std::to_string(rank), "here");
  for (const int other : ranks) {
    for (int tries = 0; !store.try_get(place + std::to_string(other)); ++tries) {
      ASSERT_LT(tries, 10'000) << "rank " << other << " is still blocked";
      std::this_thread::sleep_for(2ms);
    }
  }
}

class AcrossGroups : public testing::TestWithParam<bool> {
 protected:
  /// By splitting, or with connections of its own.
  static std::unique_ptr<Communicator> subgroup(Communicator& world, Store& store, const std::vector<int>& members,
                                                const std::string& name) {
    if (GetParam()) return world.split(members, {.timeout = 60s, .name = name});
    Corner corner(store, name);
    return world.split(members, corner, options_for("aabbcc", world.rank(), {.group = {.name = name}}));
  }

  static void run(int ranks, int victim, const std::function<void(Communicator&, Store&)>& body) {
    const std::string layout = std::string("aabbcc").substr(0, ranks);
    std::vector<int> survivors;
    for (int rank = 0; rank < ranks; ++rank) {
      if (rank != victim) survivors.push_back(rank);
    }
    run_processes(layout, victim < 0 ? std::vector<int>() : std::vector{victim}, [&](Store& store, int rank) {
      Communicator world(store, rank, ranks, options_for(layout, rank));
      body(world, store);
      meet_in_store(store, "end", rank, survivors);
    });
  }
};
INSTANTIATE_TEST_SUITE_P(Subgroups, AcrossGroups, testing::Bool(),
                         [](const auto& info) { return info.param ? "split" : "store"; });

TEST_P(AcrossGroups, ADeathIsNamedAlongAChainOfRanksThatStayAlive) {
  for (const bool by_message : {false, true}) {
    run(5, 4, [&](Communicator& world, Store& store) {
      const int rank = world.rank();
      const auto lower = rank > 0 ? subgroup(world, store, {rank - 1, rank}, std::to_string(rank)) : nullptr;
      const auto upper = rank < 4 ? subgroup(world, store, {rank, rank + 1}, std::to_string(rank + 1)) : nullptr;
      meet_in_store(store, "ready", rank, {0, 1, 2, 3, 4});
      if (rank == 4) raise(SIGKILL);
      int token = 0;
      const auto error = error_of([&] {
        (by_message ? upper->receive({&token, 1}, DataType::Int32, 1, 0) : upper->start(Barrier{})).wait();
      });
      expect_report(error, ErrorKind::PeerLost, {4}, {"died"});
      meet_in_store(store, "named", rank, {0, 1, 2, 3});
    });
  }
}

TEST_P(AcrossGroups, ADeathIsNamedInGroupsThatAreYetToBeMade) {
  run(3, 2, [](Communicator& world, Store& store) {
    const int rank = world.rank();
    meet_in_store(store, "ready", rank, {0, 1, 2});
    if (rank == 2) raise(SIGKILL);
    const auto error = error_of([&] {
      subgroup(world, store, {rank, rank + 1}, std::to_string(rank))->run(Barrier{});
    });
    expect_report(error, ErrorKind::PeerLost, {2}, {"died"});
  });
}

TEST_P(AcrossGroups, ADeathSparesThoseWhoCarryOn) {
  run(5, 4, [](Communicator& world, Store& store) {
    const int rank = world.rank();
    // Ranks 0 and 1 both get the error and recover, one slowly. Ranks 2 and 3 never touch the dead rank.
    const int first = rank / 2 * 2;
    const auto pair = rank < 4 ? subgroup(world, store, {first, first + 1}, "pair") : nullptr;
    const auto doomed = rank < 2 || rank == 4 ? subgroup(world, store, {0, 1, 4}, "doomed") : nullptr;
    meet_in_store(store, "ready", rank, {0, 1, 2, 3, 4});
    if (rank == 4) raise(SIGKILL);
    if (doomed) expect_report(error_of([&] { doomed->run(Barrier{}); }), ErrorKind::PeerLost, {4});
    if (rank % 2 == 1) std::this_thread::sleep_for(800ms);
    EXPECT_EQ(sum_of_ranks(*pair), 3);
    meet_in_store(store, "done", rank, {0, 1, 2, 3});
  });
}

TEST_P(AcrossGroups, RanksThatListDifferentMembersAreToldSo) {
  run(3, -1, [](Communicator& world, Store& store) {
    const int rank = world.rank();
    // Rank 2 takes itself for the partner of rank 0.
    const auto sum = [&] { EXPECT_EQ(sum_of_ranks(*subgroup(world, store, {0, std::max(rank, 1)}, "pair")), 3); };
    if (rank == 1) std::this_thread::sleep_for(100ms);
    if (rank < 2) sum();
    if (rank == 2) expect_report(error_of(sum), ErrorKind::Mismatch, {0, 2}, {"listed different members"});

    if (rank == 2) return;
    const auto error = error_of([&] { subgroup(world, store, {rank, 1 - rank}, "order")->run(Barrier{}); });
    expect_report(error, ErrorKind::Mismatch, {0, 1}, {"rank 1 and rank 0"});
  });
}

/// Forms a group in which the victim comes first and gets `signal` half a second later, before the others come.
void form_around_victim(const std::string& layout, int victim, int signal,
                        const std::function<void(const std::optional<Error>&)>& judge) {
  const int size = static_cast<int>(layout.size());
  run_processes(layout, {victim}, [&](Store& store, int rank) {
    if (rank == victim) std::thread([=] { std::this_thread::sleep_for(500ms), raise(signal); }).detach();
    if (rank != 0 && rank != victim) std::this_thread::sleep_for(700ms);
    const Options options = options_for(layout, rank, {.group = {.timeout = 1500ms}});
    judge(error_of([&] { Communicator(store, rank, size, options).run(Barrier{}); }));
  });
}

TEST(WhileForming, AStoppedHostLeaderIsNamedAndNotTheOthersOnItsHost) {
  form_around_victim("abbb", 2, SIGSTOP, [](const auto& error) { expect_report(error, ErrorKind::Timeout, {2}); });
}

TEST(WhileForming, ARankThatStopsAfterJoiningIsNamedAndNotItsNeighbours) {
  form_around_victim("abcdefgh", 5, SIGSTOP, [](const auto& error) { expect_report(error, ErrorKind::Timeout, {5}); });
}

TEST(WhileForming, RanksThatComeAfterADeathNameItAndNotRankZero) {
  form_around_victim("aab", 2, SIGKILL, [](const auto& error) { expect_report(error, ErrorKind::PeerLost, {2}); });
}

TEST(WhileForming, ARankThatStopsIsNamedInTheGroupsThatWereToFollow) {
  run_processes("abab", {3}, [](Store& store, int rank) {
    Communicator world(store, rank, 4, options_for("abab", rank));
    meet_in_store(store, "ready", rank, {0, 1, 2, 3});
    if (rank == 3) raise(SIGSTOP);
    // Each would make its pair with the next rank first, and then that with the one before.
    Corner corner(store, "pair");
    const Options options = options_for("abab", rank, {.group = {.timeout = 1s}});
    expect_report(error_of([&] { world.split({rank, rank + 1}, corner, options); }), ErrorKind::Timeout, {3});
    meet_in_store(store, "end", rank, {0, 1, 2});
  });
}

TEST(WhileForming, AnEarlierFailureInTheStoreDoesNotStopTheNextAttempt) {
  MemoryStore store;
  const Options hasty = options_for("ab", 0, {.group = {.timeout = 1ms}});
  expect_report(error_of([&] { const Communicator alone(store, 0, 2, hasty); }), ErrorKind::Timeout, {1});
  on_threads(2, [&](int rank) {
    if (rank == 0) std::this_thread::sleep_for(100ms);
    Communicator group(store, rank, 2, options_for("ab", rank));
    EXPECT_EQ(sum_of_ranks(group), 3);
  });
}

}  // namespace
}  // namespace shoal::comm::test
