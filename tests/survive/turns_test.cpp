#include <gtest/gtest.h>
#include <torch/torch.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <string>

#include "comm/os/socket.hpp"
#include "shoal/shoal.hpp"
#include "support/ranks.hpp"

namespace shoal::test {
namespace {

struct Cursor {
  Extra state_dict() const { return {{"position", position}}; }
  void load_state_dict(const Extra& state) { position = state.at("position").toInt(); }

  std::int64_t position = 0;
};

/// Its turns unfreeze, clamp and read on, and there is code between its two loops.
std::vector<at::Tensor> train_in_turns(const Group& world, const std::function<void(std::int64_t)>& after_update) {
  namespace nn = torch::nn;
  torch::manual_seed(0);
  nn::Sequential layers(nn::Linear(5, 7), nn::Dropout(0.5), nn::Tanh(), nn::Linear(7, 3));
  layers->ptr(0)->parameters()[1].set_requires_grad(false);
  const at::Tensor data = torch::randn({40, 2, 5});
  const auto model = fully_shard(layers, world, {.units = of_type<nn::LinearImpl>()});
  const std::vector<at::Tensor> shards = model.parameters();
  AdamW optimizer(std::vector{shards[0], shards[2], shards[3]}, 0.05);
  Cursor cursor;
  Run run = protect(model, optimizer, nullptr, {.state = {{"cursor", Stateful::of(cursor)}}});
  for (const std::int64_t limit : {3, 7}) {
    for (const std::int64_t step : run.steps(limit)) {
      optimizer.zero_grad();
      for (const std::int64_t index : microbatches(model, 5, step))
        model(data[cursor.position + index]).square().mean().backward();
      cursor.position += 5;
      model.clip_grad_norm(0.1);
      optimizer.step();
      if (step == 1) optimizer.add_param_group(std::vector{shards[1].set_requires_grad(true)});
      if (step == 4) shards[0].detach().clamp_(-0.2, 0.2);
      after_update(step);
    }
    shards[2].detach().mul_(0.5);
  }
  std::vector<at::Tensor> weights(shards.size());
  std::ranges::transform(shards, weights.begin(),
                         [&](const at::Tensor& each) { return model.spec(each).full_tensor(each); });
  return weights;
}

TEST(Turns, AJobThatShrinksTwiceEndsOnTheBitsOfOneProcess) {
  for (const char* shares_weights : {"1", "0"}) {
    comm::Address free = comm::local_address("", "");
    comm::listen_tcp(free);
    const auto be_rank = [&](int rank) {
      const std::vector<at::Tensor> expected = train_in_turns(init(), [](std::int64_t /*step*/) {});
      setenv("SHOAL_SHARED_WEIGHTS", shares_weights, 1);
      setenv("RANK", std::to_string(rank).c_str(), 1);
      setenv("WORLD_SIZE", "4", 1);
      setenv("MASTER_ADDR", "127.0.0.1", 1);
      setenv("MASTER_PORT", std::to_string(free.port).c_str(), 1);
      std::vector<at::Tensor> weights;
      EXPECT_TRUE(survive([&] {
        weights = train_in_turns(init(), [&](std::int64_t step) {
          if (step == 2 * rank + 2 && rank < 2) raise(SIGKILL);
        });
      }));
      EXPECT_TRUE(std::ranges::equal(weights, expected, torch::equal));
    };
    run_processes(4, be_rank, {.doomed = {0, 1}});
  }
}

}  // namespace
}  // namespace shoal::test
