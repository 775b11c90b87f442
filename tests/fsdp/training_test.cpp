// Every strategy trains as one process does on all ranks' batches.
#include <array>
#include <chrono>
#include <limits>
#include <random>
#include <thread>

#include "fsdp/runtime/storages.hpp"
#include "fsdp/trial.hpp"
#include "shoal/fsdp/adamw.hpp"
#include "shoal/fsdp/grad_scaler.hpp"

namespace shoal::test {
namespace {

const NetMaker kStack = [] { return make_stack(); };

ShardOptions by_block(const UnitOptions& settings) { return {.units = of_type<Block>(), .settings = settings}; }

/// Two batches in a step.
Trial::Work two_batches(const std::function<void(bool last)>& set_controls) {
  return [set_controls](const Trial::Forward& forward, int rank, int step) {
    for (const int half : {0, 1}) {
      set_controls(half == 1);
      Trial::one_batch(forward, rank, 2 * step + half);
    }
  };
}

void for_each_unit(const Trial& trial, const std::function<void(UnitControls&)>& change) {
  for (const std::string& unit : trial.model.unit_names()) change(trial.model.controls(unit));
}

class Ranks : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Training, Ranks, testing::Values(1, 2, 3, 4));

TEST_P(Ranks, TenStepsMatchOneProcessWithOneRankDelayed) {
  in_each_mode(GetParam(), [](const Group& world, Mode mode) {
    std::mt19937 random(7);
    const auto dawdle = [&] {
      const auto pause = std::chrono::microseconds(random() % 4000);
      if (static_cast<int>(random() % world.size()) == world.rank()) std::this_thread::sleep_for(pause);
    };
    Trial trial(world, mode, kStack);
    EXPECT_EQ(trial.model.shares_weights(), mode == Mode::Shared);
    for (int step = 0; step < 10; ++step) {
      trial.compute_gradients([&](const Trial::Forward& forward, int rank, int batch) {
        dawdle();
        const torch::Tensor output = forward(batch_of(rank, batch));
        dawdle();
        output.square().mean().backward();
      });
      trial.expect_same_gradients();
      dawdle();
      trial.step();
    }
    trial.expect_same_weights();
    EXPECT_EQ(trial.model.counters().all_gathers > 0, mode == Mode::Gathered || mode == Mode::Plain);
  });
}

TEST(Training, StockTransformerEncoderByLayer) {
  in_each_mode(2, [](const Group& world, Mode mode) {
    const NetMaker make = [] {
      auto net = std::make_shared<Net>();
      const auto layer = torch::nn::TransformerEncoderLayerOptions(kWidth, 1).dim_feedforward(9).dropout(0);
      auto encoder = net->register_module(
          "encoder", torch::nn::TransformerEncoder(torch::nn::TransformerEncoderOptions(layer, 4)));
      net->body = [encoder, out = net->linear("out")](const torch::Tensor& x, int /*rank*/) mutable {
        return out(encoder->forward(x.unsqueeze(1)));
      };
      return net;
    };
    Trial trial(world, mode, make, {.units = of_type<torch::nn::TransformerEncoderLayer>()});
    trial.tolerance = 1e-4;
    trial.train(3);
    EXPECT_EQ(trial.model.unit_names().size(), 5);
    EXPECT_LE(trial.model.counters().max_units_present, 3);
  });
}

TEST(Training, AccumulatesWithAndWithoutSync) {
  in_each_mode(3, [](const Group& world, Mode mode) {
    Trial trial(world, mode, kStack);
    trial.train(2, two_batches([](bool /*last*/) {}));
    const Counters synced = trial.model.counters();
    trial.train(2, two_batches([&](bool last) { trial.model.set_requires_gradient_sync(last); }));
    const Counters unsynced = trial.model.counters();
    EXPECT_EQ(unsynced.reductions - synced.reductions, synced.reductions / 2);

    for_each_unit(trial, [](UnitControls& unit) { unit.reshard_after_backward = false; });
    trial.train(2, two_batches([&](bool last) { trial.model.set_requires_gradient_sync(last); }));
    if (mode != Mode::Gathered) return;
    EXPECT_LT(trial.model.counters().all_gathers - unsynced.all_gathers, synced.all_gathers);
  });
}

TEST(Training, HybridShardingClipsAndPutsOffTheAllReduce) {
  in_each_mode(4, [](const Group& world, Mode mode) {
    Trial trial(world, mode, kStack, by_block({.shard_size = 2}));
    for (const double norm_type : {2.0, 1.0, std::numeric_limits<double>::infinity()}) {
      trial.compute_gradients(two_batches(
          [&](bool last) { for_each_unit(trial, [&](UnitControls& unit) { unit.requires_all_reduce = last; }); }));
      const double expected = torch::nn::utils::clip_grad_norm_(trial.reference->parameters(), 0.1, norm_type);
      EXPECT_GT(expected, 0.1);
      EXPECT_NEAR(trial.model.clip_grad_norm(0.1, norm_type).item<double>(), expected, 1e-5 * expected);
      trial.expect_same_gradients();
      trial.step();
    }
    trial.expect_same_weights();
  });
}

TEST(Training, AcrossUnequalHostsWithOneRankDelayed) {
  const auto body = [](const Group& world) {
    std::mt19937 random(7);
    const auto dawdle = [&](bool /*last*/) {
      if (static_cast<int>(random() % world.size()) == world.rank())
        std::this_thread::sleep_for(std::chrono::milliseconds(3));
    };
    for (const Mode mode : {Mode::Shared, Mode::Gathered, Mode::Replicated}) {
      // In pairs, one shard group lies on one host and the other does not.
      for (const int shard_size : {0, 2}) {
        Trial trial(world, mode, kStack, by_block({.shard_size = mode == Mode::Replicated ? 0 : shard_size}));
        EXPECT_EQ(trial.model.shares_weights(), mode == Mode::Shared);
        trial.train(3, two_batches(dawdle));
        if (mode != Mode::Shared) continue;
        EXPECT_EQ(trial.model.counters().all_gathers, 3 * std::ssize(trial.model.unit_names()));
      }
    }
  };
  run_ranks(4, body, {.hosts = {0, 0, 1, 2}});
}

TEST(Training, ReducesLargeUnitsInBucketsAcrossHosts) {
  const NetMaker make = [] {
    auto net = std::make_shared<Net>();
    net->body = [first = net->register_module("first", Block(40'000)),
                 second = net->register_module("second", Block(40'000))](const torch::Tensor& x, int /*rank*/) mutable {
      return second->forward(first->forward(x));
    };
    return net;
  };
  const auto body = [&](const Group& world) {
    for (const Mode mode : {Mode::Shared, Mode::Replicated}) {
      Trial trial(world, mode, make);
      trial.tolerance = 1e-3;
      trial.train(2);
    }
  };
  run_ranks(3, body, {.hosts = {0, 1, 2}});
}

TEST(Training, KeepsOrReshardsWeightsAfterForward) {
  run_ranks(4, [](const Group& world) {
    const auto gathers_per_step = [&](const UnitOptions& settings) {
      Trial trial(world, Mode::Gathered, kStack, by_block(settings));
      trial.train(3);
      return trial.model.counters().all_gathers / 3;
    };
    EXPECT_EQ(gathers_per_step({.reshard_after_forward = false}), 4);
    EXPECT_EQ(gathers_per_step({}), 7);
    EXPECT_EQ(gathers_per_step({.reshard_after_forward = true}), 8);
    EXPECT_EQ(gathers_per_step({.reshard_size = 2}), 8);
  });
}

TEST(Training, FlatShardsAndAReplicatedSubmodule) {
  in_each_mode(3, [](const Group& world, Mode mode) {
    ShardOptions options{.by_hand = {{"block0", "block1"}, {"block2"}}, .settings = {.use_orig_params = false}};
    options.configure = [](const std::string& unit, UnitOptions& settings) {
      if (unit == "block2") settings.shard_size = 1;
    };
    Trial trial(world, mode, kStack, options);
    const std::vector<std::string> names{"_flat_param_0", "block0._flat_param_0", "block2._flat_param_0"};
    EXPECT_EQ(trial.model.named_parameters().keys(), names);
    trial.train(3);
  });
}

TEST(Training, RandomModelsUnitsAndStrategies) {
  for (const int ranks : {2, 3, 4}) {
    in_each_mode(ranks, [ranks](const Group& world, Mode mode) {
      for (int seed = 0; seed < 6; ++seed) {
        SCOPED_TRACE(seed);
        std::mt19937 random(100 * ranks + 10 * static_cast<int>(mode) + seed);
        const auto pick = [&](int count) { return static_cast<int>(random() % count); };
        const NetMaker make = [model_seed = random()] {
          std::mt19937 shape(model_seed);
          auto net = std::make_shared<Net>();
          std::vector<Block> blocks;
          for (int index = 0; index < 4; ++index) {
            blocks.push_back(net->register_module("b" + std::to_string(index), Block(1 + shape() % 9)));
            if (index > 0 && shape() % 4 == 0) blocks.back()->up->weight.set_requires_grad(false);
          }
          std::vector<Block> route{blocks[0]};
          for (int call = 0; call < 4; ++call) route.push_back(blocks[shape() % blocks.size()]);
          net->body = [route](const torch::Tensor& x, int /*rank*/) mutable {
            torch::Tensor hidden = x;
            for (Block& block : route) hidden = block(hidden) / 2;
            return hidden;
          };
          return net;
        };
        ShardOptions options{.units = pick(2) == 0 ? of_size(1 + pick(80)) : of_type<Block, torch::nn::Linear>()};
        options.configure = [&](const std::string& /*unit*/, UnitOptions& settings) {
          if (mode != Mode::Replicated) settings.shard_size = std::array{0, 0, 1, ranks == 4 ? 2 : 0}[pick(4)];
          if (ranks == 4 && settings.shard_size == 0) settings.reshard_size = 2 * pick(2);
          settings.reshard_after_forward = pick(3) != 0;
          settings.forward_prefetch = pick(2) == 0;
          settings.backward_prefetch = static_cast<BackwardPrefetch>(pick(3));
          if (pick(4) == 0) settings.shared_weights = false;
        };
        Trial trial(world, mode, make, options);
        const bool sync_always = pick(2) == 0;
        trial.train(2, two_batches([&](bool last) { trial.model.set_requires_gradient_sync(last || sync_always); }));
      }
    });
  }
}

TEST(Training, MixedPrecisionMatchesAModelThatIsCastForEachStep) {
  in_each_mode(2, [](const Group& world, Mode mode) {
    const MixedPrecision precision{.param_dtype = torch::kBFloat16,
                                   .reduce_dtype = torch::kFloat,
                                   .output_dtype = torch::kDouble,
                                   .buffer_dtype = torch::kBFloat16};
    const NetMaker make = [] {
      auto net = make_stack();
      net->register_buffer("shift", torch::randn({kWidth}));
      return net;
    };
    Trial trial(world, mode, make, by_block({.mixed_precision = precision}));
    expect_close(trial.model->buffers()[0], trial.reference->buffers()[0].to(torch::kBFloat16), 0, "rank 0's buffer");
    EXPECT_EQ(trial.model(batch_of(0, 0)).scalar_type(), torch::kDouble);

    const auto narrow = make_stack();
    narrow->to(torch::kBFloat16);
    const std::vector<torch::Tensor> masters = trial.reference->parameters();
    const std::vector<torch::Tensor> copies = narrow->parameters();
    for (int step = 0; step < 3; ++step) {
      for (const int half : {0, 1}) {
        trial.model.set_requires_gradient_sync(half == 1 || step == 0);
        Trial::one_batch([&](const torch::Tensor& x) { return trial.model(x); }, world.rank(), 2 * step + half);
      }
      for (std::size_t index = 0; index < masters.size(); ++index) {
        copies[index].detach().copy_(masters[index].detach());
        masters[index].mutable_grad() = torch::zeros_like(masters[index]);
      }
      for (int batch = 0; batch < 4; ++batch) {
        Trial::one_batch([&](const torch::Tensor& x) { return narrow->forward(x.to(torch::kBFloat16)); }, batch % 2,
                         2 * step + batch / 2);
        for (std::size_t index = 0; index < masters.size(); ++index)
          masters[index].grad().add_(copies[index].grad(), 0.5);
        narrow->zero_grad();
      }
      trial.expect_same_gradients();
      trial.step();
    }
    trial.expect_same_weights();
  });
}

TEST(Training, LossScalingSkipsAStepOnAllRanksIfOneOverflows) {
  in_each_mode(2, [](const Group& world, Mode mode) {
    Trial trial(world, mode, kStack, by_block({.mixed_precision = {.param_dtype = torch::kHalf}}));
    trial.tolerance = 2e-2;
    GradScaler scaler({.initial_scale = 1 << 24, .growth_interval = 1});
    const auto backward = [&](double weight) {
      scaler.scale(trial.model(batch_of(world.rank(), 0)).to(torch::kFloat).square().mean() * weight).backward();
    };
    // Without scaling, gradients of this size are zero in fp16.
    constexpr double tiny = 1e-7;
    backward(world.rank() == 1 ? 1 : tiny);
    EXPECT_FALSE(scaler.step(trial.model, *trial.optimizer));
    EXPECT_EQ(scaler.current_scale(), 1 << 23);
    trial.expect_same_weights();
    trial.optimizer->zero_grad();

    backward(tiny);
    scaler.unscale(trial.model);
    for (const torch::Tensor& shard : trial.model.parameters()) shard.grad().div_(tiny);
    for (const int rank : {0, 1}) (trial.reference->forward(batch_of(rank, 0)).square().mean() / 2).backward();
    trial.expect_same_gradients();
    EXPECT_TRUE(scaler.step(trial.model, *trial.optimizer));
    EXPECT_EQ(scaler.current_scale(), 1 << 24);
    trial.reference_optimizer->step();
    trial.expect_same_weights();
  });
}

TEST(Training, StockAndFusedAdamWMatchOneProcess) {
  run_ranks(4, [](const Group& world) {
    for (const int variant : {0, 1, 2}) {
      const NetMaker make = [] {
        auto net = make_stack(1);
        // Two ranks own none of this one, and it gets a gradient in every other step.
        net->body = [stack = net->body, gain = net->register_parameter("gain", torch::ones({2}))](
                        const torch::Tensor& x, int rank) {
          return x.size(0) == 1 ? stack(x, rank) * gain.mean() : stack(x, rank);
        };
        return net;
      };
      Trial trial(world, Mode::Shared, make);
      trial.tolerance = 1e-4;
      const auto options = torch::optim::AdamWOptions(1e-2).weight_decay(0.1).amsgrad(variant == 2);
      trial.reference_optimizer = std::make_unique<torch::optim::AdamW>(trial.reference->parameters(), options);
      trial.optimizer = variant == 0 ? std::make_unique<torch::optim::AdamW>(trial.model.parameters(), options)
                                     : std::make_unique<AdamW>(trial.model.parameters(), options);
      trial.train(5, [](const Trial::Forward& forward, int rank, int step) {
        forward(batch_of(rank, step).narrow(0, 0, 1 + step % 2)).square().mean().backward();
      });
    }
  });
}

TEST(Training, DeferredInitGivesTheWeightsOfOneProcess) {
  run_ranks(3, [](const Group& world) {
    const auto make = [] {
      auto net = make_stack(4);
      net->register_buffer("table", torch::empty({3}));
      return net;
    };
    const auto fill = [](torch::nn::Module& module) {
      for (const torch::Tensor& tensor : module.parameters(false)) tensor.detach().normal_();
      for (const torch::Tensor& tensor : module.buffers(false)) tensor.uniform_();
    };
    const auto reference = make();
    torch::manual_seed(5);
    reference->apply(fill);

    const auto net = make();
    defer(*net);
    expect_error([&] { fully_shard(net, world); }, {"in.weight", "initialize"});
    std::int64_t most_blocks = 0;
    const auto initialize = [&](torch::nn::Module& module) {
      std::int64_t blocks = 0;
      for (const auto& child : net->children()) {
        const auto* block = child->as<Block>();
        // Neither a meta tensor nor one that has been sharded has an address.
        blocks += block != nullptr && fsdp::address_of(block->up->weight.storage()) != nullptr;
      }
      most_blocks = std::max(most_blocks, blocks);
      fill(module);
    };
    torch::manual_seed(5);
    const auto model = fully_shard(net, world, {.units = of_type<Block>(), .initialize = initialize});
    EXPECT_EQ(most_blocks, 1);
    EXPECT_TRUE(model(batch_of(0, 0)).equal(reference->forward(batch_of(0, 0))));
    EXPECT_TRUE(net->buffers()[0].equal(reference->buffers()[0]));

    const auto unfilled = make();
    defer(*unfilled);
    expect_error([&] { fully_shard(unfilled, world, {.initialize = [](torch::nn::Module&) {}}); },
                 {"did not fill", "table"});
  });
}

}  // namespace
}  // namespace shoal::test
