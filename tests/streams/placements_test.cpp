// Units as Python's side makes them: cut on any dimension, and with a companion on another mesh.
#include <c10/core/StreamGuard.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/torch.h>

#include <memory>
#include <tuple>
#include <vector>

#include "fsdp/gradients/whole_tensors.hpp"
#include "fsdp/model/model.hpp"
#include "streams/bare_backend.hpp"
#include "streams/device.hpp"
#include "support/ranks.hpp"

namespace shoal::test {
namespace {

constexpr int kLayers = 4;
constexpr double kRate = 0.1;

/// A layer has two weights that are cut, on their last and middle dimensions, and a bias that is replicated.
std::vector<at::Tensor> make_weights() {
  torch::manual_seed(1);
  std::vector<at::Tensor> weights;
  for (int layer = 0; layer < kLayers; ++layer) {
    for (const auto& shape : std::vector<std::vector<std::int64_t>>{{7, 5}, {2, 5, 7}, {7}}) {
      weights.push_back((at::randn(shape) / 3).to(sim::device()).requires_grad_());
    }
  }
  return weights;
}

at::Tensor run_layer(const std::vector<at::Tensor>& weights, int layer, const at::Tensor& x) {
  const at::Tensor* own = &weights[3 * static_cast<std::size_t>(layer)];
  return (x.matmul(own[0]).tanh().matmul(own[1].sum(0)) + own[2]).tanh();
}

at::Tensor own_region(const at::Tensor& whole, std::int64_t dim, const Group& world) {
  const Range rows = owned_rows(whole.size(dim), world.size(), world.rank());
  return whole.narrow(dim, rows.first, rows.count);
}

void descend(const at::Tensor& tensor) {
  const at::NoGradGuard no_grad;
  tensor.sub_(tensor.grad(), kRate);
  tensor.mutable_grad().reset();
}

std::vector<at::Tensor> train_alone(const at::Tensor& batches, c10::ScalarType dtype) {
  std::vector<at::Tensor> weights = make_weights();
  for (const at::Tensor& step : batches.unbind()) {
    std::vector<at::Tensor> cast;
    for (const at::Tensor& weight : weights) cast.push_back(weight.to(dtype));
    at::Tensor x = step.to(dtype);
    for (int layer = 0; layer < kLayers; ++layer) x = run_layer(cast, layer, x);
    x.square().mean().backward();
    std::ranges::for_each(weights, descend);
  }
  return weights;
}

void expect_to_match(const Group& world, const UnitOptions& options) {
  const c10::ScalarType dtype = options.mixed_precision.param_dtype.value_or(at::kFloat);
  torch::manual_seed(2);
  const at::Tensor batches = at::randn({3, world.size(), 4, 7}).to(sim::device());
  const std::vector<at::Tensor> expected = train_alone(batches, dtype);

  const std::vector<at::Tensor> weights = make_weights();
  const fsdp::UnitGroups sharded{.shard = world};
  std::vector units{std::make_shared<fsdp::Unit>(fsdp::UnitDescription{"", {}, sharded, options})};
  std::vector<at::Tensor> shards;
  for (std::size_t first = 0; first < weights.size(); first += 3) {
    const std::vector<fsdp::Parameter> parameters{
        {.names = {"up"}, .tensor = weights[first], .dim = 1},
        {.names = {"down"}, .tensor = weights[first + 1], .dim = 1},
        {.names = {"bias"}, .tensor = weights[first + 2], .groups = fsdp::UnitGroups{.replicas = world}}};
    units.push_back(std::make_shared<fsdp::Unit>(fsdp::UnitDescription{"layer", parameters, sharded, options}));
    units.front()->contain(units.back());
    for (std::size_t index = 0; index < 3; ++index) shards.push_back(units.back()->shard(index).parameter);
  }

  fsdp::Model root(units.front(), fsdp::Calls::EachUnit);
  root.start();
  for (const at::Tensor& step : batches.unbind()) {
    at::Tensor x = step[world.rank()].to(dtype);
    root.enter(*units.front());
    for (int layer = 0; layer < kLayers; ++layer) {
      root.enter(*units[1 + layer]);
      x = run_layer(weights, layer, x);
      root.leave(*units[1 + layer]);
    }
    root.leave(*units.front());
    x.square().mean().backward();
    std::ranges::for_each(shards, descend);
  }
  for (std::size_t index = 0; index < shards.size(); ++index) {
    const at::Tensor whole = expected[index].detach().cpu();
    const at::Tensor mine = index % 3 == 2 ? whole : own_region(whole, 1, world);
    EXPECT_LT((shards[index].detach().cpu() - mine).abs().max().item<double>(), dtype == at::kFloat ? 1e-5 : 2e-3)
        << index;
  }
  EXPECT_GT(root.counters().prefetches, 0);
  EXPECT_THAT(sim::take_races(), testing::IsEmpty());
}

class Placements : public testing::TestWithParam<std::tuple<bool, bool>> {};

TEST_P(Placements, TrainAsOneProcessWithNoRace) {
  const auto [mixed, offload] = GetParam();
  UnitOptions options{.device = sim::device(), .offload = offload, .limit_all_gathers = false};
  if (mixed) options.mixed_precision = {.param_dtype = at::kBFloat16, .reduce_dtype = at::kFloat};
  run_ranks(2, [&](const Group& world) {
    expect_to_match(world, options);
    const c10::StreamGuard guard(sim::new_stream());
    expect_to_match(sim::bare_group(world), options);
  });
}

INSTANTIATE_TEST_SUITE_P(Engine, Placements, testing::Combine(testing::Bool(), testing::Bool()));

TEST(Engine, WholeTensorsReachTheirOwnersWithNoRace) {
  run_ranks(2, [](const Group& world) {
    const at::Tensor whole = at::arange(15.0F).view({3, 5}).to(sim::device());
    std::vector<fsdp::SpreadTensor> tensors;
    for (const std::int64_t dim : {0, 1, 1}) {
      tensors.push_back({own_region(whole, dim, world).clone(at::MemoryFormat::Contiguous),
                         {Mesh(world, {{"data", 2}}), {Placement::shard(dim)}, {3, 5}}});
    }
    fsdp::transform_whole_tensors(tensors, sim::device(), [](std::size_t, const at::Tensor& matrix) {
      return matrix.flip({0, 1});
    });
    for (const fsdp::SpreadTensor& tensor : tensors) {
      EXPECT_TRUE(
          tensor.local.cpu().equal(own_region(whole.cpu().flip({0, 1}), tensor.spec.placements()[0].dim(), world)));
    }
    EXPECT_THAT(sim::take_races(), testing::IsEmpty());
  });
}

}  // namespace
}  // namespace shoal::test
