// Models and loops as people write them, each against one process.
#include <stdexcept>
#include <utility>

#include "fsdp/trial.hpp"

namespace shoal::test {
namespace {

using torch::Tensor;
using torch::nn::Linear;

const NetMaker kThreeBlocks = [] { return make_stack(); };
const ShardOptions kByLinear{.units = of_type<Linear>()};

/// Builds a model from a function that registers its members and returns its forward.
template <typename Describe>
NetMaker net_of(Describe describe) {
  return [describe] {
    auto net = std::make_shared<Net>();
    net->body = describe(*net);
    return net;
  };
}

void expect_trains(int ranks, const NetMaker& make, const ShardOptions& options,
                   const Trial::Work& work = Trial::one_batch) {
  in_each_mode(ranks, [&](const Group& world, Mode mode) { Trial(world, mode, make, options).train(3, work); });
}

/// Runs a block again in backward instead of saving its activations.
struct Recompute : torch::autograd::Function<Recompute> {
  using Context = torch::autograd::AutogradContext;
  static Tensor forward(Context* context, const Tensor& x, BlockImpl* block) {
    context->save_for_backward({x});
    context->saved_data["block"] = reinterpret_cast<std::int64_t>(block);
    return block->forward(x);
  }
  static std::vector<Tensor> backward(Context* context, std::vector<Tensor> gradients) {
    const torch::AutoGradMode enable_grad(true);
    const Tensor x = context->get_saved_variables()[0].detach().requires_grad_();
    reinterpret_cast<BlockImpl*>(context->saved_data["block"].toInt())->forward(x).backward(gradients[0]);
    return {x.grad(), Tensor()};
  }
};

TEST(Models, AnyParameter) {
  const NetMaker make = net_of([](Net& net) {
    const Tensor scalar = net.register_parameter("scalar", torch::rand({}));
    const Tensor empty = net.register_parameter("empty", torch::rand({0, kWidth}));
    const Tensor wide = net.register_parameter("wide", torch::rand({1}, torch::kDouble));
    const Tensor complex = net.register_parameter("complex", torch::rand({kWidth}, torch::kComplexFloat));
    const Tensor strided = net.register_parameter("strided", torch::rand({kWidth, kWidth}).t());
    const Tensor expanded = net.register_buffer("expanded", torch::rand({1}).expand({kWidth}));
    const Tensor order = net.register_parameter("order", torch::randperm(kWidth), /*requires_grad=*/false);
    const Tensor mask = net.register_parameter("mask", torch::rand({kWidth}) > 0.2, /*requires_grad=*/false);
    auto sparse =
        net.register_module("sparse", torch::nn::Embedding(torch::nn::EmbeddingOptions(9, kWidth).sparse(true)));
    return [=](const Tensor& x, int rank) mutable {
      const Tensor y = (x + sparse->forward(torch::tensor({rank}))).mm(strided).index_select(1, order) * scalar * mask;
      return (y * complex.conj()).abs().tanh() * wide + empty.sum() + expanded;
    };
  });
  expect_trains(3, make, {});
  expect_trains(3, make, {.settings = {.use_orig_params = false}});
}

TEST(Models, ClipsAScalarParameterOnce) {
  in_each_mode(3, [](const Group& world, Mode mode) {
    Trial trial(world, mode, net_of([](Net& net) {
                  return [gain = net.register_parameter("gain", torch::ones({})), a = net.linear("a")](
                             const Tensor& x, int) mutable { return a(x) * gain; };
                }));
    trial.compute_gradients();
    const double expected = torch::nn::utils::clip_grad_norm_(trial.reference->parameters(), 0.01);
    EXPECT_NEAR(trial.model.clip_grad_norm(0.01).item<double>(), expected, 1e-5);
    trial.expect_same_gradients();
  });
}

TEST(Models, WeightTiedAcrossUnits) {
  const NetMaker make = net_of([](Net& net) {
    auto first = net.linear("first");
    auto middle = net.linear("middle");
    auto last = net.register_module("last", std::make_shared<Net>());
    const Tensor tied = last->register_parameter("weight", first->weight);
    const Tensor bias = last->register_parameter("bias", torch::zeros({kWidth}));
    return [=](const Tensor& x, int) mutable { return torch::addmm(bias, middle(first(x).tanh()), tied); };
  });
  expect_trains(2, make, {.units = of_size(1)});
}

TEST(Models, BackwardFindsWeightsByAnyWay) {
  // A view of a unit's output is edited in place, and a loss leaves by a side door while the output is dropped.
  static Tensor side_loss;
  const NetMaker make = net_of([](Net& net) {
    return [a = net.linear("a"), b = net.linear("b"), c = net.linear("c")](const Tensor& x, int) mutable {
      side_loss = b(a(x).view({-1}).add_(1).view_as(x)).square().mean();
      return c(x);
    };
  });
  expect_trains(2, make, kByLinear, [](const Trial::Forward& forward, int rank, int step) {
    forward(batch_of(rank, step));
    std::exchange(side_loss, {}).backward();
  });
  // The first node of backward reads a weight.
  expect_trains(2, kThreeBlocks, kByLinear, [](const Trial::Forward& forward, int rank, int step) {
    forward(batch_of(rank, step)).backward(batch_of(rank, step + 1) / 50);
  });
}

TEST(Models, ReturnsAViewOfAWeight) {
  expect_trains(2, net_of([](Net& net) { return [a = net.linear("a")](const Tensor&, int) { return a->weight.t(); }; }),
                kByLinear);
}

TEST(Models, GradientPenalty) {
  expect_trains(2, kThreeBlocks, {.units = of_type<Block>()}, [](const Trial::Forward& forward, int rank, int step) {
    const Tensor x = batch_of(rank, step).requires_grad_();
    const Tensor y = forward(x).square().mean();
    const Tensor slope = torch::autograd::grad({y}, {x}, {}, true, /*create_graph=*/true)[0];
    (y + slope.square().sum()).backward();
  });
}

TEST(Models, SeveralForwardsAndBackwardsInAnyOrder) {
  expect_trains(2, kThreeBlocks, {.units = of_type<Block>()}, [](const Trial::Forward& forward, int rank, int step) {
    const auto loss = [&](int batch) { return forward(batch_of(rank, 4 * step + batch)).square().mean() / 4; };
    const Tensor first = loss(0);
    const Tensor second = loss(1);
    first.backward({}, /*retain_graph=*/true);
    {
      const torch::InferenceMode inference;
      loss(2);
    }
    loss(3);
    (second + loss(2)).backward();
    first.backward();
  });
}

TEST(Models, Recomputation) {
  const NetMaker make = net_of([](Net& net) {
    auto in = net.linear("in");
    auto a = net.register_module("a", Block());
    auto b = net.register_module("b", Block());
    return [=](const Tensor& x, int) mutable { return Recompute::apply(Recompute::apply(in(x), a.get()), b.get()); };
  });
  expect_trains(2, make, {.units = of_type<Block>()});
}

TEST(Models, RanksUseDifferentExpertsOfOneUnit) {
  const NetMaker make = net_of([](Net& net) {
    auto mixture = net.register_module("mixture", std::make_shared<Net>());
    std::vector<Linear> experts{mixture->linear("0"), mixture->linear("1"), mixture->linear("2"),
                                mixture->linear("unused")};
    return [experts, in = net.linear("in")](const Tensor& x, int rank) mutable { return experts[rank](in(x)); };
  });
  expect_trains(3, make, {.by_hand = {{"mixture"}}});
}

TEST(Models, RanksRunDifferentUnits) {
  const NetMaker make = net_of([](Net& net) {
    return [a = net.linear("a"), b = net.linear("b")](const Tensor& x, int rank) mutable {
      return rank == 0 ? a(x) : b(x);
    };
  });
  for (const Mode mode : {Mode::Shared, Mode::Replicated, Mode::Plain, Mode::Gathered}) {
    run_ranks(2, [&](const Group& world) {
      Trial trial(world, mode, make, kByLinear);
      if (mode == Mode::Shared || mode == Mode::Replicated) return trial.train(3);
      expect_error([&] { trial.compute_gradients(); }, {"rank 0", "rank 1", "unit 'a'", "unit 'b'"});
    });
  }
}

TEST(Models, RanksBuildDifferentModels) {
  run_ranks(3, [](const Group& world) {
    expect_error([&] { fully_shard(world.rank() == 2 ? Linear(2, 3) : Linear(3, 2), world); },
                 {"rank 2", "parameters"});
  });
}

TEST(Models, FrozenUnitsAreReleasedAndCanThaw) {
  in_each_mode(2, [](const Group& world, Mode mode) {
    Trial trial(world, mode, [] { return make_stack(6); });
    const auto freeze_blocks = [&](bool frozen) {
      for (const auto& parameters : {trial.model.named_parameters(), trial.reference->named_parameters()}) {
        for (const auto& parameter : parameters) {
          if (parameter.key().starts_with("block")) parameter->set_requires_grad(!frozen);
        }
      }
    };
    freeze_blocks(true);
    trial.train(2);
    EXPECT_EQ(trial.model.counters().reductions, 2);
    EXPECT_LE(trial.model.counters().max_units_present, 3);
    freeze_blocks(false);
    trial.train(2);
  });
}

TEST(Models, GoodStepAfterOneThatThrew) {
  static int fail_in = 0;
  const NetMaker make = net_of([](Net& net) {
    return [a = net.linear("a"), b = net.linear("b"), c = net.linear("c")](const Tensor& x, int) mutable {
      const Tensor hidden = a(x);
      if (fail_in == 1) throw std::runtime_error("in forward");
      if (fail_in == 2) hidden.register_hook([](const Tensor&) -> Tensor { throw std::runtime_error("in backward"); });
      return c(b(hidden));
    };
  });
  in_each_mode(2, [&](const Group& world, Mode mode) {
    Trial trial(world, mode, make, kByLinear);
    for (const int place : {2, 1, 2}) {
      fail_in = place;
      expect_error([&] { trial.model(batch_of(world.rank(), 99)).sum().backward(); },
                   {place == 1 ? "in forward" : "in backward"});
      fail_in = 0;
      trial.optimizer->zero_grad();
      trial.train(2);
    }
  });
}

TEST(Models, FirstPassInInferenceMode) {
  in_each_mode(2, [](const Group& world, Mode mode) {
    Trial trial(world, mode, kThreeBlocks);
    {
      const torch::InferenceMode inference;
      expect_close(trial.model.run(&Net::forward, batch_of(0, 0), 0), trial.reference->forward(batch_of(0, 0)), 1e-6,
                   "output");
    }
    trial.train(2);
  });
}

TEST(Models, ConvolutionWithBatchNorm) {
  const NetMaker make = net_of([](Net& net) {
    auto layers = net.register_module(
        "layers", torch::nn::Sequential(torch::nn::Conv1d(torch::nn::Conv1dOptions(1, 3, 3).bias(false)),
                                        torch::nn::BatchNorm1d(3), torch::nn::Conv1d(3, 5, 2)));
    return [layers](const Tensor& x, int) mutable { return layers->forward(x.unsqueeze(1)); };
  });
  expect_trains(2, make, {.units = of_size(1)});
}

TEST(Models, EmbeddingThatRenormalizesItsRows) {
  const NetMaker make = net_of([](Net& net) {
    auto table = net.register_module("table", torch::nn::Embedding(torch::nn::EmbeddingOptions(6, kWidth).max_norm(1)));
    return [table, a = net.linear("a")](const Tensor& x, int rank) mutable {
      return a(x + table->forward(torch::tensor({5 - 5 * rank})));
    };
  });
  expect_trains(2, make, {.units = of_size(1)});
}

TEST(Models, UndeclaredWriteToAWeightIsAnError) {
  run_ranks(2, [](const Group& world) {
    for (const Mode mode : {Mode::Shared, Mode::Gathered}) {
      const Trial trial(world, mode, net_of([](Net& net) {
                          return [a = net.linear("a")](const Tensor&, int) { return a->bias.detach().clamp_(-5, 5); };
                        }),
                        kByLinear);
      expect_error([&] { trial.model(batch_of(0, 0)); }, {"unit 'a'", "writes_weights"});
    }
  });
}

TEST(Models, BackwardThatHidesFromTheEngineIsAnError) {
  run_ranks(1, [](const Group& world) {
    const auto model = fully_shard(Linear(kWidth, 2), world);
    {
      const at::DisableRecordFunctionGuard hidden;
      model(batch_of(0, 0)).sum().backward();
    }
    expect_error([&] { model(batch_of(0, 0)); }, {"ran unseen"});
  });
}

TEST(Models, AbsentWeightIsAnErrorThatNamesIt) {
  in_each_mode(2, [](const Group& world, Mode mode) {
    Trial trial(world, mode, kThreeBlocks);
    const Tensor weight = trial.model->named_parameters()["block1.up.weight"];
    expect_error([&] { trial.model->forward(batch_of(0, 0)); }, {"'in.", "not present"});
    trial.train(1);
    expect_error([&] { weight.sum(); }, {"'block1.up.weight'", "not present"});
    trial.model.unshard();
    expect_close(weight, trial.reference->named_parameters()["block1.up.weight"], 1e-5, "unsharded");
    trial.model.reshard();
    expect_error([&] { weight.data_ptr(); }, {"'block1.up.weight'"});
    trial.model.unshard();
    trial.train(2);
  });
}

TEST(Models, OptimizerOnTheInnerModuleIsRefusedButItsZeroGradWorks) {
  in_each_mode(2, [](const Group& world, Mode mode) {
    Trial trial(world, mode, kThreeBlocks);
    torch::optim::AdamW wrong(trial.model->parameters());
    trial.model(batch_of(0, 9)).sum().backward();
    expect_error([&] { wrong.step(); }, {"'in.weight'"});
    trial.model->zero_grad();
    trial.train(2);
  });
}

TEST(Models, ShardsMayMoveBetweenPassesAndKeptGradientsStay) {
  in_each_mode(2, [](const Group& world, Mode mode) {
    Trial trial(world, mode, kThreeBlocks, {.units = of_type<Block>(), .settings = {.reshard_after_forward = false}});
    trial.compute_gradients();
    const Tensor kept = trial.model.parameters()[0].grad().view({-1});
    const Tensor copy = kept.clone();
    trial.model(batch_of(0, 0));
    trial.step();
    for (const auto& parameters : {trial.model.parameters(), trial.reference->parameters()}) {
      for (const Tensor& parameter : parameters) parameter.set_data(parameter.detach() / 2);
    }
    trial.train(2);
    EXPECT_TRUE(kept.equal(copy));
    for (const Tensor& shard : trial.model.parameters()) EXPECT_EQ(shard.storage().nbytes(), shard.nbytes());
    trial.model.parameters()[0].set_data(torch::zeros({1}));
    expect_error([&] { trial.model(batch_of(0, 0)); }, {"'in.weight'", "shape"});
  });
}

TEST(Models, FullParametersWithAndWithoutWriteBack) {
  in_each_mode(3, [](const Group& world, Mode mode) {
    Trial trial(world, mode, kThreeBlocks);
    const auto halve = [](const Net& net) {
      for (const Tensor& parameter : net.parameters()) parameter.detach().div_(2);
    };
    const Net& inner = *trial.model.operator->();
    trial.model.with_full_parameters([&] { halve(inner); }, /*write_back=*/false);
    trial.train(1);
    trial.model.with_full_parameters([&] { halve(inner); });
    halve(*trial.reference);
    expect_error([&] { trial.model.with_full_parameters([&] { trial.model(batch_of(0, 0)); }); },
                 {"with_full_parameters"});
    trial.train(1);
  });
}

TEST(Models, IgnoredParameterStaysAsItIs) {
  run_ranks(2, [](const Group& world) {
    const Linear linear(2, 2);
    linear->bias.detach().fill_(world.rank());
    const auto model = fully_shard(linear, world, {.ignored = {linear->bias}});
    (model(torch::ones({1, 2})).sum() * (world.rank() + 1)).backward();
    EXPECT_TRUE(model.parameters().back().is_same(linear->bias));
    EXPECT_EQ(linear->bias[0].item<float>(), world.rank());
    EXPECT_EQ(linear->bias.grad()[0].item<float>(), world.rank() + 1);
    EXPECT_EQ(model.parameters().front().grad()[0][0].item<float>(), 1.5);
  });
}

}  // namespace
}  // namespace shoal::test
