#include <gtest/gtest.h>
#include <torch/torch.h>

#include <csignal>
#include <cstdlib>
#include <memory>
#include <string>
#include <vector>

#include "comm/os/socket.hpp"
#include "shoal/fsdp/fully_shard.hpp"
#include "shoal/survive/survive.hpp"
#include "streams/bare_backend.hpp"
#include "streams/device.hpp"
#include "support/ranks.hpp"

namespace shoal::test {
namespace {

constexpr int kAllSteps = 6;
constexpr int kRanks = 3;
constexpr int kFatalStep = 3;

struct Pair : torch::nn::Module {
  at::Tensor forward(const at::Tensor& batch) { return second(first(batch).tanh()).square().mean(); }

  torch::nn::Linear first = register_module("first", torch::nn::Linear(5, 7));
  torch::nn::Linear second = register_module("second", torch::nn::Linear(7, 2));
};

std::shared_ptr<Pair> make_pair() {
  torch::manual_seed(1);
  return std::make_shared<Pair>();
}

torch::optim::SGD make_sgd(const std::vector<at::Tensor>& parameters) {
  return torch::optim::SGD(parameters, torch::optim::SGDOptions(0.1).momentum(0.9));
}

std::vector<at::Tensor> train_one_process(const at::Tensor& batches) {
  const auto net = make_pair();
  torch::optim::SGD optimizer = make_sgd(net->parameters());
  torch::optim::StepLR scheduler(optimizer, 2, 0.5);
  for (const at::Tensor& batch : batches.unbind()) {
    net->forward(batch).backward();
    optimizer.step();
    scheduler.step();
    optimizer.zero_grad();
  }
  return net->parameters();
}

void survive_on_device(int seat, bool is_bare, const at::Tensor& batches, const std::vector<at::Tensor>& expected) {
  std::vector<std::int64_t> starts;
  const bool has_finished = survive([&] {
    const Group world = is_bare ? sim::bare_group(init()) : init();
    ShardOptions options{.units = of_type<torch::nn::LinearImpl>()};
    options.settings.device = sim::device();
    const auto model = fully_shard(make_pair(), world, options);
    torch::optim::SGD optimizer = make_sgd(model.parameters());
    torch::optim::StepLR scheduler(optimizer, 2, 0.5);
    Run run = protect(model, optimizer, &scheduler);
    starts.push_back(run.steps_done());
    if (run.steps_done() > 0) {
      EXPECT_EQ(run.extra().at("next").toInt(), run.steps_done());
    }
    for (const std::int64_t step : run.steps(kAllSteps)) {
      if (seat == 0 && step == kFatalStep) raise(SIGKILL);
      model.forward(batches[step].chunk(world.size())[world.rank()].to(sim::device())).backward();
      run.step({{"next", step + 1}});
    }
    model.with_full_parameters([&] {
      const std::vector<at::Tensor> actual = model->parameters();
      for (std::size_t i = 0; i < actual.size(); ++i) EXPECT_TRUE(actual[i].cpu().allclose(expected[i], 1e-4, 1e-6));
    });
  });
  EXPECT_TRUE(has_finished);
  EXPECT_EQ(starts, (std::vector<std::int64_t>{0, kFatalStep}));
  EXPECT_EQ(sim::take_races(), std::vector<std::string>());
}

TEST(Survival, StateOnTheDeviceIsRestoredOnFewerRanks) {
  const at::Tensor batches = torch::randn({kAllSteps, 6, 5});
  for (const bool is_bare : {false, true}) {
    comm::Address free = comm::local_address("", "");
    comm::listen_tcp(free);
    const auto be_rank = [&](int seat) {
      setenv("RANK", std::to_string(seat).c_str(), 1);
      setenv("WORLD_SIZE", std::to_string(kRanks).c_str(), 1);
      setenv("MASTER_ADDR", "127.0.0.1", 1);
      setenv("MASTER_PORT", std::to_string(free.port).c_str(), 1);
      survive_on_device(seat, is_bare, batches, train_one_process(batches));
    };
    run_processes(kRanks, be_rank, {.doomed = {0}});
  }
}

}  // namespace
}  // namespace shoal::test
