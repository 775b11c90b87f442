// The test's own process never touches CUDA, which would keep its forked ranks from using it.
#include <gtest/gtest.h>
#include <torch/torch.h>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <cstdlib>
#include <functional>

#include "shoal/nccl/init.hpp"
#include "streams/training.hpp"
#include "support/ranks.hpp"

namespace shoal::test {
namespace {

const c10::Device kBoundGpu(c10::kCUDA, 0);
const c10::Device kAnyGpu(c10::kCUDA);

/// NCCL refuses two ranks of a host on one GPU, so each rank poses as a host, and they talk over loopback.
void run_nccl_ranks(int size, c10::Device device, const std::function<void(const Group&)>& body) {
  const std::uint16_t port = c10d::TCPStore("127.0.0.1", {.port = 0, .isServer = true, .waitWorkers = false}).getPort();
  run_processes(size, [&](int rank) {
    setenv("NCCL_HOSTID", c10::str("rank", rank).c_str(), 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
    const Launch launch{.launcher = "torchrun", .rank = rank, .size = size, .store_port = port};
    body(init(device, {.timeout = std::chrono::seconds(60), .launch = launch}));
  });
}

float sum_of_ranks(const Group& group, int rank) {
  return group.all_reduce(at::full({}, static_cast<float>(rank), kBoundGpu)).item<float>();
}

void train_every_way(const Group& world) {
  for (const Training& training : all_trainings()) {
    SCOPED_TRACE(training.name);
    if (training.ranks == world.size() || (world.size() == 1 && training.ranks == 2)) {
      expect_to_match_one_process(world, kBoundGpu, training);
    }
  }
}

TEST(Nccl, AProgramStartedAloneGetsAWorldOfOne) {
  run_processes(1, [](int) {
    const Group world = init(kBoundGpu);
    EXPECT_TRUE(world.backend()->getBackendName().starts_with("nccl"));
    EXPECT_TRUE(world.describe().connected);
    EXPECT_EQ(sum_of_ranks(world, 3), 3);
    EXPECT_TRUE(world.all_gather(at::ones({2}, kBoundGpu)).cpu().equal(at::ones({1, 2})));
    world.barrier();
  });
}

TEST(Nccl, RefusesADeviceThatIsNotThere) {
  run_processes(1, [](int) {
    EXPECT_THROW(init(c10::Device(c10::kCUDA, 100)), c10::ValueError);
    EXPECT_THROW(init(c10::Device(c10::kCPU)), c10::ValueError);
  });
}

class NcclRanks : public testing::TestWithParam<int> {};

TEST_P(NcclRanks, SubgroupsOfABoundGroupAreSplit) {
  run_nccl_ranks(GetParam(), kBoundGpu, [](const Group& world) {
    const Group alone = world.split({world.rank()});
    EXPECT_TRUE(alone.describe().made_by_split);
    EXPECT_EQ(sum_of_ranks(alone, world.rank()), world.rank());
  });
}

TEST_P(NcclRanks, SubgroupsAreSplitExactlyWhenTheParentIsConnected) {
  run_nccl_ranks(GetParam(), kAnyGpu, [](const Group& world) {
    std::vector<int> backwards;
    for (int rank = world.size() - 1; rank >= 0; --rank) backwards.push_back(rank);
    const int total = world.size() * (world.size() - 1) / 2;
    for (const bool connected : {false, true}) {
      const Group child = world.split(backwards);
      EXPECT_EQ(child.describe().made_by_split, connected);
      EXPECT_EQ(child.rank(), backwards[world.rank()]);
      EXPECT_EQ(sum_of_ranks(child, world.rank()), total);
      EXPECT_EQ(world.describe().connected, connected);
      EXPECT_EQ(sum_of_ranks(world, world.rank()), total);
    }
  });
}

TEST_P(NcclRanks, TrainingMatchesOneProcess) { run_nccl_ranks(GetParam(), kBoundGpu, train_every_way); }

INSTANTIATE_TEST_SUITE_P(OnOneGpu, NcclRanks, testing::Values(1, 2), testing::PrintToStringParamName());

TEST(Nccl, HybridTrainingMatchesOneProcess) { run_nccl_ranks(4, kBoundGpu, train_every_way); }

TEST(SharedGpu, TwoRanksMatchOneProcess) { run_ranks(2, train_every_way); }

TEST(SharedGpu, FourRanksMatchOneProcess) { run_ranks(4, train_every_way); }

}  // namespace
}  // namespace shoal::test
