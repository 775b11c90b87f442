// The device memory of a step, against the least that each mode needs.
#include <gtest/gtest.h>
#include <torch/torch.h>

#include <string>

#include "shoal/fsdp/fully_shard.hpp"
#include "streams/bare_backend.hpp"
#include "streams/device.hpp"
#include "support/ranks.hpp"

namespace shoal::test {
namespace {

constexpr std::int64_t kLayerWidth = 256;
constexpr int kMeasuredLayers = 8;
constexpr double kMemoryTolerance = 0.03;
const MixedPrecision kHalves{.param_dtype = at::kBFloat16, .reduce_dtype = at::kFloat};

/// Every layer is a unit, and the root has one more matrix. Activations are next to nothing.
struct Stack : torch::nn::Module {
  Stack() {
    for (int i = 0; i < kMeasuredLayers; ++i) layers->push_back(torch::nn::Linear(options));
  }
  at::Tensor forward(const at::Tensor& x) { return layers->forward(x.mm(first)).sum(); }

  torch::nn::LinearOptions options = torch::nn::LinearOptions(kLayerWidth, kLayerWidth).bias(false);
  at::Tensor first = register_parameter("first", at::eye(kLayerWidth));
  torch::nn::Sequential layers = register_module("layers", torch::nn::Sequential());
};

struct MemoryMode {
  std::string name;
  int ranks = 2;
  UnitOptions settings;
  bool steps_in_backward = false;
};

void PrintTo(const MemoryMode& mode, std::ostream* stream) { *stream << mode.name; }

/// In float32 matrices.
struct Footprint {
  double between_steps = 0;
  /// After forward, when a real model's activations peak.
  double at_loss = 0;
  double peak = 0;
};

Footprint least_for(const MemoryMode& mode) {
  const UnitOptions& settings = mode.settings;
  const int cut = settings.shard_size > 0 ? settings.shard_size : mode.ranks;
  const bool is_cast = settings.mixed_precision.param_dtype.has_value();
  const bool is_replica = cut == 1 && mode.ranks > 1;
  const double units = kMeasuredLayers + 1;
  const double weight = is_cast ? 0.5 : 1;
  const double shard = settings.offload ? 0 : 1.0 / cut;
  const double gathered = is_replica ? 0 : weight;
  const double staged = is_cast || settings.offload ? gathered / cut : 0;
  const bool keeps = settings.reshard_after_forward == false;

  // Shards and momentum, and a replica's cast copy.
  const double state = 2 * units * shard + (is_cast && is_replica ? units * weight : 0);
  // A whole gradient, its packed copy, and the result.
  const double reduction = weight + (is_replica ? 0 : 1) + 1.0 / cut;
  // One layer is reduced while the next computes. The root is present, and a third layer is on its way.
  const double in_layer = reduction + 3 * gathered + staged;
  const double first_layer = keeps ? reduction + (units - 1) * gathered + shard : in_layer + shard;
  const double late = std::max(in_layer + (units - 3) * shard, reduction + units * shard);
  return {state, state + (keeps ? units : 1) * gathered,
          state + (mode.steps_in_backward ? first_layer : std::max(first_layer, late))};
}

Footprint measure(const Group& world, const MemoryMode& mode) {
  ShardOptions options{.units = of_type<torch::nn::Linear>(), .settings = mode.settings};
  options.settings.device = sim::device();
  const auto model = fully_shard(std::make_shared<Stack>(), world, options);
  torch::optim::SGD optimizer(model.parameters(), torch::optim::SGDOptions(0.01).momentum(0.9));
  const auto in_matrices = [](std::size_t bytes) {
    return static_cast<double>(bytes) / (kLayerWidth * kLayerWidth * sizeof(float));
  };
  Footprint used;
  for (int step = 0; step < 2; ++step) {
    sim::Locked()->take_peak_bytes();
    {
      const at::Tensor loss = model.forward(at::ones({1, kLayerWidth}, sim::device()));
      used.at_loss = in_matrices(sim::bytes_in_use());
      mode.steps_in_backward ? model.backward_and_step(loss, optimizer) : loss.backward();
    }
    optimizer.step();
    optimizer.zero_grad();
    used.between_steps = in_matrices(sim::bytes_in_use());
    used.peak = in_matrices(sim::Locked()->take_peak_bytes());
  }
  return used;
}

class Memory : public testing::TestWithParam<MemoryMode> {};

TEST_P(Memory, IsTheLeastThatTheModeNeeds) {
  run_ranks(GetParam().ranks, [](const Group& world) {
    const Footprint least = least_for(GetParam());
    const Footprint used = measure(sim::bare_group(world), GetParam());
    EXPECT_NEAR(used.between_steps, least.between_steps, kMemoryTolerance * least.between_steps);
    EXPECT_NEAR(used.at_loss, least.at_loss, kMemoryTolerance * least.peak);
    EXPECT_NEAR(used.peak, least.peak, kMemoryTolerance * least.peak);
  });
}

INSTANTIATE_TEST_SUITE_P(
    Engine, Memory,
    testing::Values(MemoryMode{"Sharded"}, MemoryMode{"Mixed", 2, {.mixed_precision = kHalves}},
                    MemoryMode{"KeptWeights", 2, {.reshard_after_forward = false}},
                    MemoryMode{"Offloaded", 2, {.offload = true}}, MemoryMode{"Hybrid", 4, {.shard_size = 2}},
                    MemoryMode{"Replicated", 2, {.shard_size = 1}},
                    MemoryMode{"ReplicatedMixed", 2, {.shard_size = 1, .mixed_precision = kHalves}},
                    MemoryMode{"OneRank", 1}, MemoryMode{"OneRankMixed", 1, {.mixed_precision = kHalves}},
                    MemoryMode{"StepsInBackward", 2, {}, true}),
    testing::PrintToStringParamName());

}  // namespace
}  // namespace shoal::test
