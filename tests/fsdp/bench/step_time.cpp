// Times a training step from C++ with each optimizer and each way for weights to be present:
//   cmake --build build/dev --target fsdp_step_time && build/dev/bin/shoal run -n 2 build/dev/bin/fsdp_step_time
#include <torch/torch.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <vector>

#include "shoal/fsdp/adamw.hpp"
#include "shoal/fsdp/fully_shard.hpp"

namespace {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::duration<double, std::milli>;

struct Shape {
  const char* name;
  int layers;
  int width;
  int tokens;
};

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

template <typename Optimizer>
void measure(const shoal::Group& world, const Shape& shape, const char* variant, const shoal::UnitOptions& settings) {
  namespace nn = torch::nn;
  const auto layer =
      nn::TransformerEncoderLayerOptions(shape.width, shape.width / 64).dim_feedforward(4 * shape.width).dropout(0);
  const auto model =
      shoal::fully_shard(nn::TransformerEncoder(nn::TransformerEncoderOptions(layer, shape.layers)), world,
                         {.units = shoal::of_type<nn::TransformerEncoderLayer>(), .settings = settings});
  Optimizer optimizer(model.parameters(), 1e-4);
  const torch::Tensor input = torch::randn({shape.tokens, 1, shape.width});
  const torch::Tensor target = torch::randn_like(input);
  std::vector<double> steps;
  std::vector<double> updates;
  for (int step = -2; step < 5; ++step) {
    world.barrier();
    const Clock::time_point start = Clock::now();
    torch::mse_loss(model(input), target).backward();
    const Clock::time_point middle = Clock::now();
    optimizer.step();
    optimizer.zero_grad();
    if (step < 0) continue;
    steps.push_back(Milliseconds(Clock::now() - start).count());
    updates.push_back(Milliseconds(Clock::now() - middle).count());
  }
  if (world.rank() != 0) return;
  std::printf("%-5s %-24s step %7.1f ms, of which the optimizer %6.1f ms\n", shape.name, variant, median(steps),
              median(updates));
}

}  // namespace

int main() {
  const shoal::Group world = shoal::init();
  for (const Shape& shape : {Shape{"wide", 6, 768, 64}, Shape{"deep", 48, 128, 32}}) {
    measure<torch::optim::AdamW>(world, shape, "shared, stock AdamW", {.shared_weights = true});
    measure<shoal::AdamW>(world, shape, "shared, fused AdamW", {.shared_weights = true});
    measure<shoal::AdamW>(world, shape, "gathered, fused AdamW", {.shared_weights = false});
    measure<shoal::AdamW>(world, shape, "replicated, fused AdamW", {.shard_size = 1});
  }
}
