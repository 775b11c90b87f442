#include <gtest/gtest.h>
#include <torch/torch.h>

#include <csignal>
#include <cstdlib>
#include <string>
#include <vector>

#include "comm/os/socket.hpp"
#include "shoal/fsdp/fully_shard.hpp"
#include "shoal/fsdp/matrix_optimizers.hpp"
#include "shoal/fsdp/parallel_layers.hpp"
#include "shoal/survive/survive.hpp"
#include "support/ranks.hpp"

namespace shoal::test {
namespace {

struct Outcome {
  std::int64_t first_step = 0;
  std::vector<at::Tensor> weights;
};

/// Tensor-parallel over all of `world`. `before_step` may end the process.
Outcome train_on_mesh(const Group& world, bool protects, const std::function<void(std::int64_t)>& before_step) {
  namespace nn = torch::nn;
  const Mesh mesh(world, {{"data", 1}, {"tensor", -1}});
  torch::manual_seed(0);
  nn::Sequential layers(ColumnParallelLinear(nn::Linear(5, 7), mesh["tensor"]), nn::Tanh(),
                        RowParallelLinear(nn::Linear(7, 4), mesh["tensor"]));
  layers->to(torch::kDouble);
  const at::Tensor batches = torch::randn({6, 3, 5}, torch::kDouble);
  const auto model = fully_shard(layers, mesh, {.shard_axes = {"data"}});
  const std::vector<at::Tensor> shards = model.parameters();
  Muon muon(model, {shards[0]}, 0.05);
  Adafactor adafactor(model, {shards[1], shards[2], shards[3]}, 0.1);
  std::optional<Run> run;
  if (protects) run = protect(model, {muon, adafactor});
  Outcome outcome{run ? run->steps_done() : 0};
  for (std::int64_t step = outcome.first_step; step < batches.size(0); ++step) {
    model(batches[step]).square().mean().backward();
    before_step(step);
    if (run) {
      run->step();
    } else {
      muon.step();
      adafactor.step();
      model.zero_grad();
    }
  }
  for (const at::Tensor& shard : shards) outcome.weights.push_back(model.spec(shard).full_tensor(shard));
  return outcome;
}

TEST(Meshes, ATensorParallelJobGoesOnWithFewerRanks) {
  comm::Address free = comm::local_address("", "");
  comm::listen_tcp(free);
  const auto be_rank = [&](int rank) {
    const Outcome expected = train_on_mesh(init(), /*protects=*/false, [](std::int64_t /*step*/) {});
    setenv("RANK", std::to_string(rank).c_str(), 1);
    setenv("WORLD_SIZE", "3", 1);
    setenv("MASTER_ADDR", "127.0.0.1", 1);
    setenv("MASTER_PORT", std::to_string(free.port).c_str(), 1);
    Outcome outcome;
    EXPECT_TRUE(survive([&] {
      outcome = train_on_mesh(init(), /*protects=*/true, [&](std::int64_t step) {
        if (rank == 1 && step == 3) raise(SIGKILL);
      });
    }));
    EXPECT_EQ(outcome.first_step, 3);
    const auto is_close = [](const at::Tensor& a, const at::Tensor& b) { return a.allclose(b, 1e-9, 1e-9); };
    EXPECT_TRUE(std::ranges::equal(outcome.weights, expected.weights, is_close));
  };
  run_processes(3, be_rank, {.doomed = {1}});
}

}  // namespace
}  // namespace shoal::test
