#include <gtest/gtest.h>
#include <torch/torch.h>

#include <cmath>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/scratch.hpp"
#include "shoal/checkpoint/checkpoint.hpp"
#include "shoal/fsdp/fully_shard.hpp"
#include "support/ranks.hpp"

namespace shoal {
namespace {

namespace nn = torch::nn;
namespace optim = torch::optim;
using test::refuses;
using test::run_ranks;
using test::Scratch;
using Kind = CheckpointError::Kind;

/// Sizes that divide unevenly, a layer with fewer rows than there are ranks, a tied weight and a buffer.
struct Net : nn::Module {
  explicit Net(double dropout = 0, std::int64_t width = 7)
      : dropout(dropout),
        first(register_module("first", nn::Linear(5, width))),
        middle(register_module("middle", nn::Linear(width, width))),
        last(register_module("last", nn::Linear(width, 1))),
        tied(register_parameter("tied", middle->weight)),
        seen(register_buffer("seen", torch::zeros({}))) {}

  torch::Tensor forward(const torch::Tensor& x) {
    seen += x.sum();
    return last(torch::dropout(middle(first(x).tanh()).tanh().matmul(tied), dropout, true));
  }

  double dropout;
  nn::Linear first, middle, last;
  torch::Tensor tied, seen;
};

std::shared_ptr<Net> seeded_net(int seed, double dropout = 0) {
  torch::manual_seed(seed);
  return std::make_shared<Net>(dropout);
}

Sharded<Net> sharded_net(const Group& world, int seed, UnitOptions settings = {}, double dropout = 0) {
  return fully_shard(seeded_net(seed, dropout), world, {.by_hand = {{"first"}, {"last"}}, .settings = settings});
}

/// One global batch for each step, which any of the tests' world sizes divides.
template <typename Model>
void train_steps(Model& model, optim::Optimizer& optimizer, int from, int to, int rank = 0, int size = 1) {
  for (int step = from; step < to; ++step) {
    const auto batch = (torch::arange(300, torch::kFloat) * (step + 1)).sin().view({60, 5}).chunk(size)[rank];
    optimizer.zero_grad();
    (model.forward(batch) - batch.slice(1, 0, 1)).square().mean().backward();
    optimizer.step();
  }
}

torch::Tensor all_weights(const nn::Module& module) {
  std::vector<torch::Tensor> flat;
  for (const auto& parameter : module.parameters()) flat.push_back(parameter.detach().flatten());
  return torch::cat(flat);
}

torch::Tensor all_weights(const ShardedModel& model) {
  torch::Tensor weights;
  model.with_full_parameters([&] { weights = all_weights(model.module()); }, /*write_back=*/false);
  return weights;
}

/// `scale` changes every setting, so that a load has to restore them.
std::unique_ptr<optim::Optimizer> make_optimizer(int kind, const std::vector<torch::Tensor>& parameters, double scale) {
  const double lr = 0.02 * scale;
  switch (kind) {
    case 0:
      return std::make_unique<optim::AdamW>(parameters,
                                            optim::AdamWOptions(lr).betas({0.8 * scale, 0.9}).amsgrad(scale == 1));
    case 1:
      return std::make_unique<optim::Adam>(parameters, optim::AdamOptions(lr).weight_decay(0.1 * scale));
    case 2:
      return std::make_unique<optim::SGD>(parameters, optim::SGDOptions(lr).momentum(0.9 * scale).nesterov(scale == 1));
    case 3:
      return std::make_unique<optim::RMSprop>(parameters,
                                              optim::RMSpropOptions(lr).momentum(0.5 * scale).centered(scale == 1));
    default:
      return std::make_unique<optim::Adagrad>(parameters, optim::AdagradOptions(lr).lr_decay(0.1 * scale));
  }
}

TEST(Training, ResumingIsBitIdenticalWithDropoutForEveryOptimizer) {
  const Scratch scratch;
  run_ranks(2, [&](const Group& world) {
    for (int kind = 0; kind < 5; ++kind) {
      SCOPED_TRACE(kind);
      const UnitOptions settings{.shared_weights = kind % 2 == 0, .use_orig_params = kind < 3};
      const auto model = sharded_net(world, world.rank(), settings, 0.3);
      const auto optimizer = make_optimizer(kind, model.parameters(), 1);
      train_steps(model, *optimizer, 0, 3, world.rank(), 2);
      const PendingSave pending = async_save(scratch / "run", model, *optimizer);
      train_steps(model, *optimizer, 3, 6, world.rank(), 2);
      pending.wait();

      const auto resumed = sharded_net(world, 99, settings, 0.3);
      const auto resumed_optimizer = make_optimizer(kind, resumed.parameters(), 0.5);
      EXPECT_TRUE(load(scratch / "run", resumed, *resumed_optimizer).empty());
      train_steps(resumed, *resumed_optimizer, 3, 6, world.rank(), 2);
      EXPECT_TRUE(all_weights(resumed).equal(all_weights(model)));
      EXPECT_TRUE(resumed->seen.equal(model->seen));
    }
  });
}

// Python saved the fixture with tensor parallelism on 2 by 2 ranks. Each parameter counts up from 100 times its number.
TEST(Training, TheVersion2FixtureOpensOnThreeRanks) {
  run_ranks(3, [](const Group& world) {
    const auto model = fully_shard(nn::Sequential(nn::Linear(5, 7), nn::Tanh(), nn::Linear(7, 3)), world);
    optim::AdamW optimizer(model.parameters());
    load(FIXTURES "/version2", model, optimizer);
    double start = 0;
    for (const Shard& shard : model.shards()) {
      const torch::Tensor expected =
          torch::arange(shard.slices[0].count) + (start + static_cast<double>(shard.slices[0].first));
      const auto& state =
          static_cast<optim::AdamWParamState&>(*optimizer.state().at(shard.parameter.unsafeGetTensorImpl()));
      EXPECT_TRUE(shard.local.flatten().equal(expected));
      EXPECT_TRUE(state.exp_avg().flatten().allclose(expected / 10));
      start += 100;
    }
  });
}

TEST(Training, TwoRanksSaveAndAnyJobCarriesOnLikeOneProcess) {
  const auto reference = seeded_net(0);
  auto untied = reference->parameters();
  untied.erase(untied.begin());
  train_steps(*reference, *make_optimizer(0, untied, 1), 0, 6);

  const Scratch scratch;
  run_ranks(2, [&](const Group& world) {
    for (const bool original : {true, false}) {
      const auto model = sharded_net(world, 0, {.use_orig_params = original});
      const auto optimizer = make_optimizer(0, model.parameters(), 1);
      train_steps(model, *optimizer, 0, 3, world.rank(), 2);
      save(scratch / (original ? "original" : "flat"), model, *optimizer);
    }
  });
  for (const int size : {1, 3, 4, 5}) {
    run_ranks(size, [&](const Group& world) {
      for (const char* saved : {"original", "flat"}) {
        for (const UnitOptions& settings :
             {UnitOptions{}, {.use_orig_params = false}, {.shard_size = size == 4 ? 2 : 1}}) {
          const auto model = sharded_net(world, 99, settings);
          const auto optimizer = make_optimizer(0, model.parameters(), 0.5);
          load(scratch / saved, model, *optimizer);
          train_steps(model, *optimizer, 3, 6, world.rank(), size);
          EXPECT_LT((all_weights(model) - all_weights(*reference)).abs().max().item<double>(), 1e-5) << saved << size;
        }
      }
    });
  }
}

TEST(Training, ExtraValuesComeBack) {
  const Scratch scratch;
  run_ranks(2, [&](const Group& world) {
    const auto model = sharded_net(world, 0);
    c10::Dict<std::int64_t, std::string> names;
    names.insert(3, "three");
    save(scratch / "run", model, {},
         {{"rank", world.rank()},
          {"best", -std::numeric_limits<double>::infinity()},
          {"whole", 2.0},
          {"$none", {}},
          {"pair", std::tuple(true, std::vector{0.1, 0.2})},
          {"names", names},
          {"tensor", torch::arange(6).view({2, 3}).t()}});
    const Extra extra = load(scratch / "run", model);
    EXPECT_EQ(extra.at("rank").toInt(), world.rank());
    EXPECT_EQ(extra.at("best").toDouble(), -std::numeric_limits<double>::infinity());
    EXPECT_EQ(extra.at("whole").toDouble(), 2.0);
    EXPECT_TRUE(extra.at("$none").isNone());
    EXPECT_EQ(extra.at("pair").toTupleRef().elements()[1].toListRef()[1].toDouble(), 0.2);
    EXPECT_EQ(extra.at("names").toGenericDict().at(3).toStringRef(), "three");
    EXPECT_TRUE(extra.at("tensor").toTensor().equal(torch::arange(6).view({2, 3}).t()));
  });
}

TEST(Training, WhatDoesNotFitIsRefusedAndChangesNothing) {
  const Scratch scratch;
  run_ranks(2, [&](const Group& world) {
    const auto model = sharded_net(world, 0);
    EXPECT_TRUE(refuses([&] { load(scratch / "run", model); }, Kind::NotFound, "no checkpoint"));
    save(scratch / "run", model, *make_optimizer(0, model.parameters(), 1));

    const auto other = sharded_net(world, 1);
    const auto before = all_weights(other);
    optim::SGD sgd(other.parameters(), 0.1);
    optim::LBFGS lbfgs(other.parameters());
    EXPECT_TRUE(refuses([&] { load(scratch / "run", other, sgd); }, Kind::Unfit, "saved from AdamW"));
    EXPECT_TRUE(refuses([&] { load(scratch / "run", other, {sgd, sgd}); }, Kind::Unfit, "holds 1 optimizers"));
    EXPECT_TRUE(refuses([&] { save(scratch / "run", other, lbfgs); }, Kind::Unfit, "only the optimizers"));
    EXPECT_TRUE(refuses([&] { save(scratch / "run", model, sgd); }, Kind::Unfit, "not among"));
    EXPECT_TRUE(all_weights(other).equal(before));
    const auto wider = fully_shard(std::make_shared<Net>(0, 8), world);
    EXPECT_TRUE(refuses([&] { load(scratch / "run", wider); }, Kind::Unfit, "[7, 5] there but [8, 5] in the model"));
  });
}

TEST(Training, ALoadDropsGradientsAndWithoutAnOptimizerLeavesTheGenerator) {
  const Scratch scratch;
  run_ranks(2, [&](const Group& world) {
    const auto clean = sharded_net(world, 0);
    save(scratch / "run", clean);
    const auto used = sharded_net(world, 1);
    used.set_requires_gradient_sync(false);
    used.forward(torch::ones({1, 5})).sum().backward();
    used.set_requires_gradient_sync(true);

    torch::manual_seed(7);
    const auto drawn = torch::rand({3});
    torch::manual_seed(7);
    load(scratch / "run", used);
    EXPECT_TRUE(torch::rand({3}).equal(drawn));
    for (const auto& model : {clean, used}) model.forward(torch::full({1, 5}, 0.5)).sum().backward();
    for (std::size_t i = 0; i < clean.parameters().size(); ++i) {
      EXPECT_TRUE(used.parameters()[i].grad().equal(clean.parameters()[i].grad()));
    }
  });
}

TEST(Training, FrozenWeightsCanBeLeftOut) {
  const Scratch scratch;
  run_ranks(2, [&](const Group& world) {
    const auto partly_frozen = [&](int frozen_seed, int seed) {
      const auto frozen = seeded_net(frozen_seed)->first->weight;
      const auto net = seeded_net(seed);
      net->first->weight.requires_grad_(false).copy_(frozen.detach());
      return fully_shard(net, world);
    };
    const auto model = partly_frozen(0, 0);
    save(scratch / "run", model, {}, {}, {.trainable_only = true});
    const auto resumed = partly_frozen(0, 1);
    load(scratch / "run", resumed);
    EXPECT_TRUE(all_weights(resumed).equal(all_weights(model)));
    EXPECT_TRUE(refuses([&] { load(scratch / "run", partly_frozen(1, 1)); }, Kind::Unfit, "first.weight was frozen"));
  });
}

TEST(Training, ExportedWeightsLoadAsPretrainedOnes) {
  const Scratch scratch;
  run_ranks(2, [&](const Group& world) { save(scratch / "run", sharded_net(world, 0)); });
  export_checkpoint(scratch / "run", scratch / "out");
  run_ranks(3, [&](const Group& world) {
    const auto model = sharded_net(world, 1, {.use_orig_params = false});
    EXPECT_TRUE(load_pretrained(scratch / "out", model).empty());
    EXPECT_TRUE(all_weights(model).equal(all_weights(*seeded_net(0))));
  });
}

}  // namespace
}  // namespace shoal
