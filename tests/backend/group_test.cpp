#include "shoal/backend/group.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest-spi.h>
#include <gtest/gtest.h>
#include <torch/torch.h>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <csignal>
#include <cstdlib>
#include <optional>
#include <string>

#include "shoal/backend/error.hpp"
#include "shoal/backend/fast_paths.hpp"
#include "shoal/backend/label.hpp"
#include "support/ranks.hpp"

namespace shoal {
namespace {

using test::run_processes;
using test::run_ranks;

int count_ranks(const Group& group) { return group.all_reduce(torch::ones({1})).item<int>(); }

std::string failure_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const c10::DistBackendError& error) {
    return error.what();
  }
  return "";
}

TEST(Harness, ReportsWhatGoesWrongInARank) {
  EXPECT_NONFATAL_FAILURE_ON_ALL_THREADS(run_processes(2, [](int rank) { EXPECT_EQ(rank, 0) << "on purpose"; }),
                                         "rank 1 failed");
  EXPECT_NONFATAL_FAILURE_ON_ALL_THREADS(run_processes(1, [](int) { raise(SIGKILL); }), "killed by signal");
}

TEST(Init, AloneGivesAWorldOfOne) {
  run_processes(1, [](int) { EXPECT_EQ(count_ranks(init({.launch = Launch{}})), 1); });
}

TEST(Init, ReadsTheEnvironmentAndCanBeRepeated) {
  std::string port;
  {
    c10d::TCPStoreOptions any_port{.port = 0, .isServer = true, .waitWorkers = false};
    port = std::to_string(c10d::TCPStore("127.0.0.1", any_port).getPort());
  }
  run_processes(3, [&](int rank) {
    setenv("RANK", std::to_string(rank).c_str(), 1);
    setenv("WORLD_SIZE", "3", 1);
    setenv("MASTER_ADDR", "127.0.0.1", 1);
    setenv("MASTER_PORT", port.c_str(), 1);
    for (int turn = 0; turn < 3; ++turn) {
      const Group world = init();
      EXPECT_EQ(world.rank(), rank);
      EXPECT_EQ(count_ranks(world), 3);
    }
    connect(read_launch())->run(comm::Barrier{});
  });
}

// The nodes' restart counts differ, and the store still has what earlier processes wrote.
TEST(Init, MeetsAgainInALaunchersStoreWithNoOldKeys) {
  run_processes(1, [](int) {
    const c10d::TCPStore server("127.0.0.1", {.port = 0, .isServer = true, .waitWorkers = false});
    const auto launch_of = [&](int rank, int run) {
      return Launch{"torchrun", rank, 3, 0, "127.0.0.1", server.getPort(), true, rank == 1 ? run : 0};
    };
    run_processes(2, [&](int rank) {
      const std::string error = failure_of([&] { open_store(launch_of(2 * rank, 0), std::chrono::seconds(2)); });
      EXPECT_TRUE(error.starts_with("rank 1 did not join")) << error;
    });
    for (int run = 0; run < 2; ++run) {
      run_processes(3, [&](int rank) {
        if (rank == run) usleep(200'000);
        const auto store = open_store(launch_of(rank, run), std::chrono::seconds(60));
        EXPECT_EQ(store->add("starts of " + std::to_string(rank), 1), 1);
        EXPECT_EQ(count_ranks(init({.launch = launch_of(rank, run)})), 3);
      });
    }
  });
}

TEST(Group, HasBlockingCollectives) {
  run_ranks(3, [](const Group& world) {
    const auto own = [&] { return torch::full({2, 1}, world.rank() + 1.0); };
    EXPECT_TRUE(world.all_reduce(own(), c10d::ReduceOp::PRODUCT).equal(torch::full({2, 1}, 6.0)));
    EXPECT_TRUE(world.broadcast(own(), 1).equal(torch::full({2, 1}, 2.0)));
    EXPECT_TRUE(world.all_gather(own()).equal(torch::arange(1.0, 4.0).view({3, 1, 1}).expand({3, 2, 1})));
    EXPECT_THROW(world.broadcast(own(), 3), c10::ValueError);
    world.barrier();
  });
}

TEST(Group, SplitsOnceItIsConnected) {
  run_ranks(3, [](const Group& world) {
    for (const bool connected : {false, true}) {
      if (world.rank() == 1) {
        EXPECT_THROW(world.split({2, 0}), c10::ValueError);
      } else {
        const Group pair = world.split({2, 0});
        EXPECT_EQ(pair.rank(), world.rank() == 0 ? 1 : 0);
        EXPECT_EQ(pair.describe().made_by_split, connected);
        EXPECT_EQ(count_ranks(pair), 2);
      }
      world.barrier();
    }
  });
}

TEST(Group, EndsWithItsLastOwnerThoughAWeakReferenceRemains) {
  run_ranks(2, [](const Group& world) {
    std::optional<Group> pair = world.split({0, 1});
    EXPECT_EQ(count_ranks(*pair), 2);
    const c10::weak_intrusive_ptr<c10d::Backend> weak(pair->backend());
    if (world.rank() == 0) {
      pair.reset();
    } else {
      EXPECT_THAT(failure_of([&] { pair->barrier(); }), testing::HasSubstr("rank 0 left the group"));
    }
    // Rank 0 keeps its weak reference for as long as rank 1 waits.
    world.barrier();
  });
}

TEST(Group, ShrinksAroundTheRanksThatItLost) {
  const auto body = [](const Group& world) {
    world.barrier();
    if (world.rank() == 0) raise(SIGKILL);
    EXPECT_NE(failure_of([&] { world.barrier(); }).find("rank 0"), std::string::npos);
    ASSERT_EQ(world.lost(), std::vector{0});
    EXPECT_EQ(count_ranks(world.shrink(world.lost())), 2);
  };
  run_ranks(3, body, {.doomed = {0}});
}

TEST(Group, ItsErrorHasAKindAndCulprits) {
  run_ranks(3, [](const Group& world) {
    try {
      world.all_reduce(torch::ones({world.rank() == 1 ? 2 : 1}));
      ADD_FAILURE();
    } catch (const GroupError& error) {
      EXPECT_EQ(error.kind(), comm::ErrorKind::Mismatch);
      EXPECT_EQ(error.culprits(), std::vector{1});
    }
  });
}

TEST(Label, TheInnermostAppearsInReports) {
  run_ranks(2, [](const Group& world) {
    const Label outer("outer" + std::to_string(world.rank()));
    {
      const Label inner("inner");
      world.barrier();
    }
    EXPECT_NE(failure_of([&] { world.barrier(); }).find("outer1"), std::string::npos);
  });
}

TEST(FastPaths, ShareMemoryInsideAHost) {
  run_ranks(3, [](const Group& world) {
    auto& fast = dynamic_cast<FastPaths&>(*world.backend());
    ASSERT_TRUE(fast.on_one_host());
    const at::Tensor region = fast.allocate_shared(4);
    region[world.rank()] = world.rank() + 1;
    world.barrier();
    EXPECT_TRUE(region.equal(torch::tensor({1, 2, 3, 0}, torch::kByte)));
  });
}

TEST(FastPaths, ReduceUnevenShardsOnAnyLayout) {
  const auto body = [](const Group& world) {
    auto& fast = dynamic_cast<FastPaths&>(*world.backend());
    EXPECT_FALSE(fast.on_one_host());
    const std::vector<std::int64_t> counts{3, 2, 0};
    const at::Tensor values = torch::arange(5.0);
    const at::Tensor own = values.split_with_sizes(counts)[world.rank()];
    for (const bool async : {false, true}) {
      const at::Tensor fresh = torch::ones_like(own);
      const at::Tensor added = torch::ones_like(own);
      const at::Tensor input = values.to(torch::kBFloat16);
      fast.reduce_shards({{input, counts, fresh}, {world.rank() == 1 ? at::Tensor() : input, counts, added, true}},
                         torch::kBFloat16, 0.5, async)
          ->wait();
      EXPECT_TRUE(fresh.equal(own * 1.5));
      EXPECT_TRUE(added.equal(own + 1));
    }
  };
  run_ranks(3, body, {.hosts = {0, 1, 0}});
}

}  // namespace
}  // namespace shoal
