// What only real processes can show: death, freezing, exit, fork, limits, and reading another address space.

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <numeric>

#include "processes.hpp"

namespace shoal::comm::test {
namespace {

class Processes : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(Layouts, Processes, testing::Values("aaaaaaaa", "abcdefgh", "aaabccdd"),
                         [](const auto& info) { return info.param; });

TEST_P(Processes, LargeBuffersCrossAddressSpaces) {
  run_group_of_processes(GetParam(), {}, [](Communicator& group) {
    constexpr std::size_t kCount = 40'000;
    std::vector<float> ordinary(8 * kCount);
    std::vector<std::shared_ptr<std::byte>> allocated;
    // Each allocation after the first makes the arena grow.
    for (const std::size_t mebibytes : {0, 2, 63, 200}) {
      allocated.push_back(group.allocate(mebibytes << 20));
      float* all = mebibytes == 0 ? ordinary.data() : reinterpret_cast<float*>(allocated.back().get());
      float* mine = all + group.rank() * kCount;
      std::iota(mine, mine + kCount, static_cast<float>(group.rank() * kCount));
      group.run(AllGather{mine, all, kCount, DataType::Float32});
      group.run(AllReduce{all, all, 8 * kCount, DataType::Float32, {ReduceOp::Average}});
      group.run(ReduceScatter{all, mine, kCount, DataType::Float32, {ReduceOp::Average}});
      for (std::size_t i = 0; i < 8 * kCount; ++i) ASSERT_EQ(all[i], i);
    }
  });
}

TEST_P(Processes, ADeathIsNamedEverywhereAndSurvivorsCarryOn) {
  for (const int victim : {0, 5}) {
    run_group_of_processes(GetParam(), {victim}, [&](Communicator& group) {
      std::thread killer;
      const auto error = error_of([&] {
        for (int call = 0; call < 100'000; ++call) {
          EXPECT_EQ(sum_of_ranks(group, 200'000), 36);
          if (call == 0 && group.rank() == victim)
            killer = std::thread([] { std::this_thread::sleep_for(10ms), raise(SIGKILL); });
        }
      });
      expect_report(error, ErrorKind::PeerLost, {victim}, {"died"});
      EXPECT_EQ(group.lost(), std::vector{victim});
      std::vector survivors = {0, 1, 2, 3, 4, 5, 6, 7};
      std::erase(survivors, victim);
      EXPECT_EQ(sum_of_ranks(*group.split(survivors), 200'000), 28);
    });
  }
}

TEST_P(Processes, ADeathEndsWaitsForOtherRanksOfALazyGroupDespiteAForkedChild) {
  run_group_of_processes(GetParam(), {3}, [](Communicator& group) {
    if (group.rank() == 3) {
      const pid_t job = getppid();
      if (fork() == 0) {
        for (int tries = 0; tries < 200 && kill(job, 0) == 0; ++tries) std::this_thread::sleep_for(10ms);
        _exit(0);
      }
      raise(SIGKILL);
    }
    int never = 0;
    const Request receive = group.receive({&never, 1}, DataType::Int32, group.rank() == 0 ? 1 : 0, 0);
    expect_report(error_of([&] { receive.wait(); }), ErrorKind::PeerLost, {3});
  });
}

TEST_P(Processes, AFrozenRankIsNamedByWhetherItEntered) {
  for (const bool enters : {false, true}) {
    run_group_of_processes(GetParam(), {3}, [&](Communicator& group) {
      const auto others = group.rank() == 3 ? nullptr : group.split({0, 1, 2, 4, 5, 6, 7});
      sum_of_ranks(group, 5);
      std::vector<float> data(400'000);
      const AllReduce call{data.data(), data.data(), data.size()};
      if (group.rank() == 3) {
        if (enters) group.start(call).wait_for(300ms);
        raise(SIGSTOP);
      }
      std::this_thread::sleep_for(enters ? 1000ms : 0ms);
      others->run(Barrier{});
      const auto error = error_of([&] { group.run(call, {.timeout = 500ms}); });
      if (enters) {
        expect_report(error, ErrorKind::Timeout, {3}, {"entered and did not finish call 2"});
      } else {
        expect_report(error, ErrorKind::Timeout, {3},
                      {"never entered call 2", "its last call was call 1, all_reduce(count=5"});
      }
    });
  }
}

TEST_P(Processes, ACallSucceedsAlthoughFastRanksVanishAfterIt) {
  run_group_of_processes(GetParam(), {}, [](Communicator& group) {
    EXPECT_EQ(sum_of_ranks(group, 1'000'000), 36);
    _exit(HasFailure() ? 1 : 0);
  });
}

TEST_P(Processes, NewsStillSpreadsWhenMostRanksHaveLeft) {
  // Ranks 0 and 3 of eight are not neighbours on the control channel.
  run_group_of_processes(GetParam(), {3}, [](Communicator& world) {
    if (world.rank() != 0 && world.rank() != 3) return;
    const auto pair = world.split({0, 3});
    pair->run(Barrier{});
    for (int tries = 0; world.lost().size() < 5 && tries < 3000; ++tries) std::this_thread::sleep_for(1ms);
    if (world.rank() == 3) raise(SIGKILL);
    expect_report(error_of([&] { pair->run(Barrier{}); }), ErrorKind::PeerLost, {3});
  });
}

TEST(OneProcess, ThatExitsWithoutDestroyingItsGroupHasLeft) {
  run_group_of_processes("aab", {2}, [](Communicator& group) {
    if (group.rank() == 2) std::exit(0);  // NOLINT(concurrency-mt-unsafe)
    expect_report(error_of([&] { group.run(Barrier{}); }), ErrorKind::PeerLost, {2}, {"left the group"});
  });
}

TEST(OneProcess, ThatLeavesBecauseOfAFailurePassesTheBlameOn) {
  run_group_of_processes("aaa", {2}, [](Communicator& world) {
    const auto pair = world.split({1, world.rank() == 2 ? 2 : 0});
    const auto other = world.rank() == 1 ? world.split({1, 2}) : nullptr;
    if (world.rank() == 2) raise(SIGKILL);
    expect_report(error_of([&] { (other ? other : pair)->run(Barrier{}); }), ErrorKind::PeerLost, {2});
  });
}

TEST(OneProcess, ThatForksKeepsItsGroupToItself) {
  run_processes("aa", {}, [](Store& store, int rank) {
    auto group = std::make_unique<Communicator>(store, rank, 2, options_for("aa", rank));
    auto memory = group->allocate(64);
    group->start(Barrier{}).wait();
    const pid_t child = fork();
    if (child == 0) {
      EXPECT_THROW(group->run(Barrier{}), std::logic_error);
      memory.reset();
      group.reset();
      _exit(testing::Test::HasFailure() ? 1 : 0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    EXPECT_EQ(sum_of_ranks(*group), 3);
  });
}

TEST(OneProcess, OfAnyRankMakesRoomForItsConnections) {
  run_processes("abc", {}, [](Store& store, int rank) {
    rlimit limit{};
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = 64;
    setrlimit(RLIMIT_NOFILE, &limit);
    const Communicator group(store, rank, 3, options_for("abc", rank));
    getrlimit(RLIMIT_NOFILE, &limit);
    EXPECT_GT(limit.rlim_cur, 64);
  });
}

TEST(OneProcess, ThatCannotShareMemoryUsesTcpAndWarnsOnce) {
  run_processes("aaa", {}, [](Store& store, int rank) {
    rlimit usual{};
    getrlimit(RLIMIT_FSIZE, &usual);
    const rlimit tiny{4096, usual.rlim_max};
    if (rank == 1) setrlimit(RLIMIT_FSIZE, &tiny);
    int warnings = 0;
    Communicator group(store, rank, 3, options_for("aaa", rank, {.warn = [&](const std::string&) { ++warnings; }}));
    const float sum = sum_of_ranks(group, 100'000);
    setrlimit(RLIMIT_FSIZE, &usual);
    EXPECT_EQ(sum, 6);
    EXPECT_EQ(warnings, rank == 1 ? 1 : 0);
    EXPECT_EQ(group.describe().transports,
              (std::vector<std::string>{"shm", std::getenv("FI_PROVIDER") ? "libfabric" : "tcp"}));
  });
}

}  // namespace
}  // namespace shoal::comm::test
