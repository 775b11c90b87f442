#include "streams/training.hpp"

#include <gtest/gtest.h>
#include <torch/torch.h>

#include <memory>
#include <stdexcept>
#include <vector>

#include "shoal/fsdp/fully_shard.hpp"

namespace shoal::test {
namespace {

namespace nn = torch::nn;

constexpr int kSteps = 3;
constexpr int kBlocks = 4;
constexpr std::int64_t kWidth = 7;  // Divides evenly among no number of ranks.
constexpr double kMaxNorm = 0.5;
constexpr double kPenalty = 0.1;

struct Block : nn::Module {
  at::Tensor forward(const at::Tensor& x) { return x + (skips_down ? up(x).narrow(1, 0, kWidth) : down(up(x).tanh())); }

  bool skips_down = false;
  nn::Linear up = register_module("up", nn::Linear(kWidth, 11));
  nn::Linear down = register_module("down", nn::Linear(11, kWidth));
};

enum class Trouble : std::uint8_t { None, StopsEarly, ForwardThrows, BackwardThrows };

struct Net : nn::Module {
  Net() {
    for (int i = 0; i < kBlocks; ++i)
      blocks.push_back(register_module(c10::str("block", i), std::make_shared<Block>()));
  }

  at::Tensor forward(const at::Tensor& batch, Trouble trouble) {
    at::Tensor x = embed(batch);
    for (int i = 0; i < kBlocks; ++i) {
      if (i == kBlocks / 2) {
        if (trouble == Trouble::StopsEarly) break;
        if (trouble == Trouble::ForwardThrows) throw std::domain_error("on purpose");
        if (trouble == Trouble::BackwardThrows) {
          x.register_hook([](const at::Tensor&) { throw std::domain_error("on purpose"); });
        }
      }
      x = blocks[i]->forward(x);
    }
    return head(x).to(at::kFloat).square().mean();
  }

  nn::Linear embed = register_module("embed", nn::Linear(5, kWidth));
  nn::Linear head = register_module("head", nn::Linear(kWidth, 3));
  std::vector<std::shared_ptr<Block>> blocks;
};

std::shared_ptr<Net> make_net(const Training& training) {
  torch::manual_seed(1);
  auto net = std::make_shared<Net>();
  for (const at::Tensor& parameter : net->blocks[1]->parameters()) parameter.requires_grad_(!training.freeze_a_block);
  net->blocks[2]->skips_down = training.skip_a_layer;
  return net;
}

torch::optim::SGD make_optimizer(const std::vector<at::Tensor>& parameters) {
  return torch::optim::SGD(parameters, torch::optim::SGDOptions(0.05).momentum(0.9).weight_decay(0.1));
}

at::Tensor penalty_on(const std::vector<at::Tensor>& parameters) {
  std::vector<at::Tensor> squares;
  for (const at::Tensor& parameter : parameters) squares.push_back(parameter.square().sum());
  return kPenalty * at::stack(squares).sum();
}

struct Outcome {
  std::vector<at::Tensor> losses;
  std::shared_ptr<Net> net;
};

/// `batches` is indexed by step, rank and micro-batch. The losses are those of `rank`.
Outcome train_alone(const at::Tensor& batches, int rank, const Training& training) {
  const at::ScalarType dtype = training.settings.mixed_precision.param_dtype.value_or(at::kFloat);
  Outcome outcome{.net = make_net(training)};
  const auto working = make_net(training);
  outcome.net->to(batches.device());
  working->to(batches.device(), dtype);
  const std::vector<at::Tensor> masters = outcome.net->parameters();
  const std::vector<at::Tensor> copies = working->parameters();
  torch::optim::SGD optimizer = make_optimizer(masters);

  for (const at::Tensor& step : batches.unbind()) {
    for (std::size_t i = 0; i < masters.size(); ++i) copies[i].detach().copy_(masters[i].detach());
    for (int source = 0; source < step.size(0); ++source) {
      for (const at::Tensor& batch : step[source].unbind()) {
        const at::Tensor loss = working->forward(batch.to(dtype), Trouble::None);
        if (source == rank) outcome.losses.push_back(loss.detach());
        working->zero_grad();
        loss.backward();
        for (std::size_t i = 0; i < masters.size(); ++i) {
          if (!copies[i].grad().defined()) continue;
          const at::Tensor share = copies[i].grad().to(at::kFloat) / step.size(0);
          masters[i].mutable_grad() = masters[i].grad().defined() ? masters[i].grad() + share : share;
        }
      }
    }
    if (training.penalize_shards) penalty_on(masters).backward();
    if (training.clip) nn::utils::clip_grad_norm_(masters, kMaxNorm);
    optimizer.step();
    optimizer.zero_grad();
  }
  return outcome;
}

void interrupt(const Sharded<Net>& model, const at::Tensor& batch) {
  EXPECT_THROW(model.forward(batch, Trouble::BackwardThrows).backward(), std::domain_error);
  EXPECT_THROW(model.forward(batch, Trouble::ForwardThrows), std::domain_error);
  model.zero_grad(/*set_to_none=*/false);
}

/// Comes just before the optimizer, which then writes shards that a prefetch with no taker may still be reading.
void evaluate(const Sharded<Net>& model, const at::Tensor& batch) {
  const at::NoGradGuard no_grad;
  model.forward(batch, Trouble::None);
  model.forward(batch, Trouble::StopsEarly);
}

std::vector<at::Tensor> train_sharded(const Sharded<Net>& model, const at::Tensor& batches, const Training& training) {
  torch::optim::SGD optimizer = make_optimizer(model.parameters());
  std::vector<at::Tensor> losses;
  for (const at::Tensor& step : batches.unbind()) {
    if (training.interruptions) interrupt(model, step[0]);
    for (int i = 0; i < training.micro_batches; ++i) {
      if (training.prepare) training.prepare(model, i + 1 == training.micro_batches);
      const at::Tensor penalty = training.penalize_shards ? penalty_on(model.parameters()) : at::Tensor();
      const at::Tensor loss = model.forward(step[i], Trouble::None);
      losses.push_back(loss.detach());
      const at::Tensor total = penalty.defined() ? loss + penalty : loss;
      const bool steps = training.steps_in_backward && i + 1 == training.micro_batches;
      steps ? model.backward_and_step(total, optimizer) : total.backward();
    }
    if (training.clip) model.clip_grad_norm(kMaxNorm);
    if (training.interruptions) evaluate(model, step[0]);
    optimizer.step();
    optimizer.zero_grad(/*set_to_none=*/!training.keep_gradient_memory);
  }
  return losses;
}

double largest_difference(const at::Tensor& a, const at::Tensor& b) {
  return a.numel() == 0 ? 0 : (a.cpu() - b.cpu()).abs().max().item<double>();
}

}  // namespace

void expect_to_match_one_process(const Group& world, c10::Device device, const Training& training) {
  torch::manual_seed(2);
  const at::Tensor batches = at::randn({kSteps, world.size(), training.micro_batches, 6, 5}).to(device);
  const Outcome expected = train_alone(batches, world.rank(), training);

  ShardOptions options{.units = of_type<Block>(), .settings = training.settings};
  options.settings.device = device;
  const auto model = fully_shard(make_net(training), world, options);
  const std::vector<at::Tensor> losses = train_sharded(model, batches.select(1, world.rank()), training);

  // In low precision, a last-bit difference in a weight can flip its rounding.
  const double tolerance = training.settings.mixed_precision.param_dtype ? 2e-3 : 1e-5;
  EXPECT_LT(largest_difference(at::stack(losses), at::stack(expected.losses)), tolerance);
  const auto weights = expected.net->named_parameters();
  for (const Shard& shard : model.shards()) {
    EXPECT_EQ(shard.local.device(), training.settings.offload ? c10::Device(c10::kCPU) : device);
    for (const ShardSlice& slice : shard.slices) {
      const at::Tensor actual = shard.local.detach().flatten().narrow(0, slice.offset, slice.count);
      const at::Tensor whole = weights[slice.names.front()].detach().flatten();
      EXPECT_LT(largest_difference(actual, whole.narrow(0, slice.first, slice.count)), tolerance)
          << slice.names.front();
    }
  }
}

}  // namespace shoal::test
