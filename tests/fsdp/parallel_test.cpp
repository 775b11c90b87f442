// Tensor, sequence and expert parallelism, and recomputation, each against one plain process.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/autocast_mode.h>

#include <optional>

#include "fsdp/trial.hpp"
#include "shoal/fsdp/collectives.hpp"
#include "shoal/fsdp/matrix_optimizers.hpp"
#include "shoal/fsdp/parallel_layers.hpp"
#include "shoal/fsdp/recompute.hpp"

namespace shoal::test {
namespace {
namespace parallel {

namespace nn = torch::nn;
using torch::Tensor;

constexpr std::int64_t kVocabulary = 11;
constexpr double kExact = 1e-10;

Tensor drawn(c10::IntArrayRef shape, int seed) {
  return torch::randn(shape, at::detail::createCPUGenerator(seed), torch::kDouble);
}

template <typename M>
std::shared_ptr<M> in_double(std::shared_ptr<M> module) {
  module->to(torch::kDouble);
  return module;
}

/// Trains both with momentum, decay and clipping. The reference sees all data ranks' batches.
template <typename M>
void expect_trains_alike(const Sharded<M>& model, nn::Module& reference, int data_rank, int data_ranks,
                         const std::function<Tensor(bool sharded, int data_rank, int step)>& loss_of) {
  const auto options = torch::optim::SGDOptions(0.3).momentum(0.9).weight_decay(0.01);
  torch::optim::SGD optimizer(model.parameters(), options);
  torch::optim::SGD plain(reference.parameters(), options);
  for (int step = 0; step < 4; ++step) {
    for (int rank = 0; rank < data_ranks; ++rank) (loss_of(false, rank, step) / data_ranks).backward();
    if (step == 3) {
      model.backward_and_step(loss_of(true, data_rank, step), optimizer);
    } else {
      // The second step takes its batch twice, at half the weight, and the first time without sync.
      for (int left = step == 1 ? 2 : 1; left > 0; --left) {
        model.set_requires_gradient_sync(left == 1);
        (loss_of(true, data_rank, step) / (step == 1 ? 2 : 1)).backward();
      }
      const double norm = nn::utils::clip_grad_norm_(reference.parameters(), 0.05);
      EXPECT_NEAR(model.clip_grad_norm(0.05).template item<double>(), norm, kExact * norm);
      EXPECT_GT(norm, 0.05);
      optimizer.step();
      optimizer.zero_grad();
    }
    plain.step();
    plain.zero_grad();
  }
  const auto expected = reference.named_parameters();
  ASSERT_EQ(model.named_parameters().keys(), expected.keys());
  for (const auto& shard : model.named_parameters()) {
    expect_close(model.spec(shard.value()).full_tensor(shard.value()), expected[shard.key()], kExact, shard.key());
  }
}

/// Four ranks on one host, and then on two, which each axis of a 2 by 2 mesh spans in its turn.
void on_any_hosts(const std::function<void(const Group&)>& body) {
  for (const std::vector<int>& hosts : {std::vector<int>(), {0, 0, 1, 1}, {0, 1, 0, 1}})
    run_ranks(4, body, {.hosts = hosts});
}

TEST(Parallel, RedistributeHasTheValuesAndGradientsOfOneTensor) {
  run_ranks(3, [](const Group& world) {
    const Mesh mesh(world, {{"all", 3}});
    const Placement replicate = Placement::replicate();
    const std::vector<Placement> targets{replicate, Placement::shard(0), Placement::shard(-1).in_blocks_of(2)};
    for (const Placement& from : {Placement::partial(), targets[0], targets[1], targets[2]}) {
      for (const Placement& to : targets) {
        for (const bool partial_gradient : {false, true}) {
          if (partial_gradient && to != replicate) continue;
          SCOPED_TRACE(c10::str(from, " to ", to, " ", partial_gradient));
          // The last rank gets no rows, and one column.
          const Tensor whole = drawn({4, 2, 5}, 1).requires_grad_();
          const Tensor factors = drawn({4, 2, 5}, 2);
          const Tensor first = torch::autograd::grad({(whole.pow(3) * factors).sum()}, {whole}, {}, true, true)[0];
          first.square().sum().backward();

          const auto part = [&](const Placement& placement, const Tensor& tensor) {
            const double share = (world.rank() + 1) / 6.0;
            return placement.is_partial() ? tensor.detach() * share
                                          : TensorSpec(mesh, {placement}, {4, 2, 5}).local_part(tensor);
          };
          const Tensor local = part(from, whole).requires_grad_();
          RedistributeOptions options{.partial_gradient = partial_gradient};
          if (from.is_shard()) options.length = whole.size(from.dim());
          const Tensor result = redistribute(local, world, from, to, options);
          expect_close(result, part(to, whole), kExact, "the result");
          const Tensor loss = (result.pow(3) * part(partial_gradient ? Placement::partial() : to, factors)).sum();
          const Tensor gradient = torch::autograd::grad({loss}, {local}, {}, true, true)[0];
          const Placement lies = from.is_partial() ? replicate : from;
          expect_close(gradient, part(lies, first), kExact, "the gradient");
          // The gradient of a term is every rank's, so each takes a share of what follows from it.
          (gradient.square().sum() / (from.is_partial() ? 3 : 1)).backward();
          expect_close(local.grad(), part(lies, whole.grad()), kExact, "the second gradient");
        }
      }
    }
    expect_error([&] { redistribute(drawn({2}, 0), world, replicate, Placement::partial()); },
                 {"replicated or sharded"});
    expect_error([&] { redistribute(drawn({3}, 0), world, targets[1], replicate, {.length = 6}); }, {"not its part"});
    expect_error([&] { all_to_all(drawn({4}, 0), world); }, {"4 rows", "[1, 1, 1]"});
  });
}

/// With no axis it is made of LibTorch's own layers.
struct Mlp : ParallelModule {
  Mlp(const std::optional<MeshAxis>& axis, const ParallelOptions& options)
      : norm(register_module("norm", nn::LayerNorm(nn::LayerNormOptions({kWidth})))) {
    const nn::Linear whole_up(kWidth, 9);
    const nn::Linear whole_down(9, kWidth);
    up = axis ? nn::AnyModule(ColumnParallelLinear(whole_up, *axis, options)) : nn::AnyModule(whole_up);
    down = axis ? nn::AnyModule(RowParallelLinear(whole_down, *axis, options)) : nn::AnyModule(whole_down);
    register_module("up", up.ptr());
    register_module("down", down.ptr());
    if (axis && options.outer.is_shard()) sum_gradients(norm->parameters(), *axis);
  }

  /// A collective comes before the first weight.
  Tensor forward(const Tensor& x) { return norm(x + down.forward(torch::tanh(up.forward(x)))); }

  nn::LayerNorm norm;
  nn::AnyModule up, down;
};

struct Language : nn::Module {
  explicit Language(const std::optional<MeshAxis>& mesh_axis = {}, const ParallelOptions& settings = {})
      : axis(mesh_axis), options(settings), table(nn::EmbeddingOptions(kVocabulary, kWidth).padding_idx(-2)) {
    if (axis) divided = VocabParallelEmbedding(table, *axis, options);
    axis ? register_module<nn::Module>("table", divided.ptr()) : register_module<nn::Module>("table", table.ptr());
    for (const char* name : {"a", "b"}) blocks.push_back(register_module(name, std::make_shared<Mlp>(axis, options)));
  }

  Tensor forward(const Tensor& tokens, bool recomputes = false) {
    Tensor x = axis ? divided(tokens) : table(tokens);
    for (const auto& block : blocks) x = recomputes ? recompute(block, x) : block->forward(x);
    const Tensor targets = tokens.roll(1, 1).masked_fill(tokens.eq(3), -100);
    const Tensor logits = axis ? divided->logits(x) : torch::linear(x, table->weight);
    if (!axis || options.whole_inner) return nn::functional::cross_entropy(logits.flatten(0, 1), targets.flatten());
    return parallel_cross_entropy(logits, targets, axis->group, kVocabulary, {.block = options.block});
  }

  std::optional<MeshAxis> axis;
  ParallelOptions options;
  nn::Embedding table;
  VocabParallelEmbedding divided = nullptr;
  std::vector<std::shared_ptr<Mlp>> blocks;
};

Tensor tokens_of(int rank, int step) {
  return torch::randint(kVocabulary, {3, 4}, at::detail::createCPUGenerator(100 * step + rank + 1));
}

TEST(Parallel, TensorAndSequenceParallelLayersMatchOneProcess) {
  on_any_hosts([](const Group& world) {
    const std::vector<ParallelOptions> layouts{{},
                                               {.outer = Placement::shard(1)},
                                               {.block = 2, .whole_inner = true},
                                               {.outer = Placement::shard(1), .block = 4}};
    for (int turn = 0; turn < 16; ++turn) {
      SCOPED_TRACE(turn);
      const Mesh mesh = turn < 12   ? Mesh(world, {{"data", 2}, {"tensor", 2}})
                        : turn < 14 ? Mesh(world, {{"data", 1}, {"tensor", 4}})
                                    : Mesh(world, {{"tensor", 1}, {"data", 4}});
      const int data_rank = mesh["data"].group.rank();
      torch::manual_seed(0);
      const auto reference = in_double(std::make_shared<Language>());
      torch::manual_seed(data_rank);
      const auto module = in_double(std::make_shared<Language>(mesh["tensor"], layouts[turn % 4]));
      // Copies start from the first rank's values too.
      module->blocks[0]->norm->bias.detach().fill_(world.rank());
      ShardOptions options{.units = of_type<Mlp>(), .settings = {.shared_weights = turn / 4 != 1}};
      (turn / 4 == 2 ? options.replicate_axes : options.shard_axes) = {"data"};
      if (turn % 3 == 0 && turn / 4 != 2) options.placement = [](const auto&, auto) { return Placement::shard(-1); };
      const auto model = fully_shard(module, mesh, options);
      EXPECT_EQ(model.unit_names(), (std::vector<std::string>{"", "a", "b"}));
      expect_trains_alike(
          model, *reference, data_rank, mesh["data"].group.size(), [&](bool sharded, int rank, int step) {
            return sharded ? model(tokens_of(rank, step), step % 2 == 1) : reference->forward(tokens_of(rank, step));
          });
    }
  });
}

TEST(Parallel, MixedPrecisionGivesNearlyTheGradientsOfOneProcess) {
  run_ranks(4, [](const Group& world) {
    const Mesh mesh(world, {{"data", 2}, {"tensor", 2}});
    torch::manual_seed(0);
    Language reference;
    torch::manual_seed(0);
    const auto model =
        fully_shard(std::make_shared<Language>(mesh["tensor"], ParallelOptions{.outer = Placement::shard(1)}), mesh,
                    {.units = of_type<Mlp>(),
                     .settings = {.mixed_precision = {.param_dtype = torch::kBFloat16, .reduce_dtype = torch::kFloat}},
                     .shard_axes = {"data"}});
    model(tokens_of(mesh["data"].group.rank(), 0), true).backward();
    ((reference.forward(tokens_of(0, 0)) + reference.forward(tokens_of(1, 0))) / 2).backward();
    for (const auto& shard : model.named_parameters()) {
      expect_close(model.spec(*shard).full_tensor(shard->grad()), reference.named_parameters()[shard.key()].grad(),
                   0.05, shard.key());
    }
  });
}

TEST(Parallel, CrossEntropyTakesMaskedClassesAndRefusesBadTargets) {
  run_ranks(2, [](const Group& world) {
    const TensorSpec spec(Mesh(world, {{"tensor", 2}}), {Placement::shard(1)}, {3, 5});
    Tensor whole = drawn({3, 5}, 0) * 1000;
    whole[0].slice(0, 3).fill_(-std::numeric_limits<double>::infinity());
    const Tensor local = spec.local_part(whole.requires_grad_()).requires_grad_();
    const Tensor targets = torch::tensor({1, 2, 4});
    const Tensor losses = parallel_cross_entropy(local, targets, world, 5, {2, at::Reduction::None});
    const Tensor expected = torch::cross_entropy_loss(whole, targets, {}, at::Reduction::None, 2);
    expect_close(losses, expected, kExact, "the losses");
    (losses.sum() + expected.sum()).backward();
    expect_close(spec.full_tensor(local.grad()), whole.grad(), kExact, "the gradient");
    expect_error([&] { parallel_cross_entropy(local, targets + 1, world, 5); }, {"outside the classes"});
    expect_error([&] { parallel_cross_entropy(local, targets, world, 8); }, {"part of 8 classes"});
    VocabParallelEmbedding table(nn::Embedding(4, 2), spec.mesh()["tensor"]);
    expect_error([&] { table(targets); }, {"outside the embedding"});
  });
}

/// Each token goes to one of four experts. With no axis, one process has them all.
struct Mixture : ParallelModule {
  static constexpr std::int64_t kExperts = 4;

  explicit Mixture(const std::optional<MeshAxis>& mesh_axis = {})
      : axis(mesh_axis), router(register_module("router", nn::Linear(kWidth, kExperts))) {
    const Tensor whole = torch::randn({kExperts, kWidth, kWidth}).requires_grad_();
    experts =
        axis ? register_part("experts", whole, {*axis}, {Placement::shard(0)}) : register_parameter("experts", whole);
  }

  /// Only the first `open` experts get tokens.
  Tensor forward(const Tensor& x, std::int64_t open) {
    const auto [gates, choices] = router(x).softmax(1).slice(1, 0, open).max(1);
    if (!axis) return gates.unsqueeze(1) * torch::bmm(x.unsqueeze(1), experts.index({choices})).squeeze(1).tanh();

    const Group& group = axis->group;
    const auto by_rank = [&](const Tensor& counts) {
      const Tensor sums = counts.view({group.size(), -1}).sum(1);
      return std::vector(sums.data_ptr<std::int64_t>(), sums.data_ptr<std::int64_t>() + group.size());
    };
    const Tensor order = choices.argsort();
    const Tensor leaving = choices.bincount({}, kExperts);
    const Tensor arriving = all_to_all(leaving, group);
    Tensor rows = all_to_all(x.index({order}), group, by_rank(leaving), by_rank(arriving));
    // A rank that has no tokens does not touch its experts.
    if (rows.size(0) > 0) {
      const Tensor own = torch::arange(experts.size(0)).repeat({group.size()}).repeat_interleave(arriving);
      rows = torch::bmm(rows.unsqueeze(1), experts.index({own})).squeeze(1).tanh();
    }
    return gates.unsqueeze(1) * all_to_all(rows, group, by_rank(arriving), by_rank(leaving)).index({order.argsort()});
  }

  std::optional<MeshAxis> axis;
  nn::Linear router;
  Tensor experts;
};

TEST(Parallel, MixtureOfExpertsMatchesOneProcess) {
  on_any_hosts([](const Group& world) {
    for (int turn = 0; turn < 8; ++turn) {
      SCOPED_TRACE(turn);
      const Mesh mesh(world, {{"data", -1}, {"expert", turn < 6 ? 2 : 4}});
      const auto build = [](const std::optional<MeshAxis>& axis) {
        torch::manual_seed(0);
        auto net = std::make_shared<Net>();
        net->body = [in = net->linear("in"), first = net->register_module("first", std::make_shared<Mixture>(axis)),
                     second = net->register_module("second", std::make_shared<Mixture>(axis))](const Tensor& x,
                                                                                               int open) mutable {
          return second->forward(first->forward(in(x), open), 4).sub(1).square().sum(1).mean();
        };
        return in_double(net);
      };
      const auto reference = build({});
      ShardOptions options{
          .units = of_type<Mixture>(), .settings = {.shared_weights = turn % 2 == 0}, .shard_axes = {"data", "expert"}};
      if (turn / 2 == 1)
        options.placement = [](const auto&, auto) { return ShardPlacement(Placement::shard(-1), {{"expert"}}); };
      if (turn / 2 == 2) options.settings.shard_size = 2;
      const auto model = fully_shard(build(mesh["expert"]), mesh, options);
      expect_trains_alike(model, *reference, world.rank(), 4, [&](bool sharded, int rank, int step) {
        const Tensor x = drawn({6, kWidth}, 10 * step + rank);
        const int open = step % 2 == 0 ? 4 : 2;
        return sharded ? model(x, open) : reference->forward(x, open);
      });
    }
  });
}

TEST(Parallel, DeferredPartsGetTheValuesOfOneProcess) {
  run_ranks(4, [](const Group& world) {
    const Mesh mesh(world, {{"data", 2}, {"tensor", 2}});
    // The last block is neither deferred nor filled, and must keep its values.
    const auto initialize = [](nn::Module& module) {
      const torch::NoGradGuard no_grad;
      for (const Tensor& parameter : module.parameters(/*recurse=*/false)) {
        if (parameter.requires_grad()) parameter.normal_();
      }
    };
    const auto build = [](const std::optional<MeshAxis>& axis) {
      torch::manual_seed(0);
      auto made = std::make_shared<Language>(axis);
      for (const Tensor& parameter : made->blocks[1]->parameters()) parameter.requires_grad_(false);
      return made;
    };
    const auto reference = build({});
    const auto module = build(mesh["tensor"]);
    defer(*module->blocks[0]);
    torch::manual_seed(7);
    reference->apply(initialize);
    torch::manual_seed(7 + world.rank());
    const auto model =
        fully_shard(module, mesh, {.units = of_type<Mlp>(), .initialize = initialize, .shard_axes = {"data"}});
    for (const auto& shard : model.named_parameters()) {
      EXPECT_TRUE(model.spec(*shard).full_tensor(*shard).equal(reference->named_parameters()[shard.key()]))
          << shard.key();
    }
  });
}

TEST(Parallel, MistakesAreRefused) {
  run_ranks(2, [](const Group& world) {
    const Mesh mesh(world, {{"data", 1}, {"tensor", 2}});
    const auto module = std::make_shared<Language>(mesh["tensor"]);
    const auto refuses = [&](const ShardOptions& options, const std::vector<std::string>& words) {
      expect_error([&] { fully_shard(module, mesh, options); }, words);
    };
    const auto placed = [](const ShardPlacement& where) {
      return ShardOptions{.shard_axes = {"data"}, .placement = [=](const auto&, auto) { return where; }};
    };
    refuses({}, {"shard_axes"});
    refuses({.shard_axes = {"batch"}}, {"no axis 'batch'"});
    refuses({.shard_axes = {"data", "tensor"}}, {"Module 'table'", "same batch", "'tensor'"});
    refuses({.settings = {.use_orig_params = false}, .shard_axes = {"data"}}, {"'table.weight'", "use_orig_params"});
    refuses(placed(Placement::shard(1)), {"'a.norm.weight'", "Shard(1)"});
    refuses(placed({Placement::shard(0), {{"tensor"}}}), {"'tensor'", "data axes"});
    expect_error([&] { fully_shard(module, world); }, {"axis 'tensor' of another mesh"});

    const nn::Embedding table(kVocabulary, kWidth);
    nn::Linear head(kWidth, kVocabulary);
    head->weight = table->weight;
    const ColumnParallelLinear tied(head, mesh["tensor"]);
    for (const nn::Sequential& both :
         {nn::Sequential(table, tied), nn::Sequential(VocabParallelEmbedding(table, mesh["tensor"]), tied)}) {
      expect_error([&] { fully_shard(both, mesh, {.shard_axes = {"data"}}); },
                   {"'0.weight' and '1.weight'", "logits()"});
    }

    const auto model = fully_shard(module, mesh, {.shard_axes = {"data"}});
    expect_error([&] { Muon(model, model.parameters()); }, {"'a.norm.weight'", "no matrix"});
    expect_error([&] { Adafactor(model, module->parameters()); }, {"not among"});
    expect_error([&] { Adafactor(model, model.parameters(), AdafactorOptions().d(0)); }, {"at least 1"});
    const auto flat = fully_shard(nn::Linear(2, 2), world, {.settings = {.use_orig_params = false}});
    expect_error([&] { Adafactor(flat, flat.parameters()); }, {"flat shard"});

    // The ranks along "tensor" do not see the same batch.
    const auto plain = fully_shard(nn::Linear(kWidth, 2), mesh, {.shard_axes = {"data"}});
    (plain(batch_of(0, 0)).sum() * (1 + 1e-5 * world.rank())).backward();
    expect_error([&] { plain.clip_grad_norm(1); }, {"along 'tensor'", "sum_gradients"});
  });
}

TEST(Parallel, MatrixOptimizersKeepEachGroupsOptions) {
  run_ranks(1, [](const Group& world) {
    const auto model = fully_shard(nn::Sequential(nn::Linear(2, 2), nn::Linear(2, 2)), world);
    const std::vector<Tensor> shards = model.parameters();
    using Params = torch::optim::OptimizerParamGroup;
    Muon muon(model, {Params({shards[0]}, std::make_unique<MuonOptions>(0.5)), Params({shards[2]})}, 0.25);
    Adafactor adafactor(model, {Params({shards[1]}, std::make_unique<AdafactorOptions>(0.5))}, 0.25);
    adafactor.add_param_group(Params({shards[3]}, std::make_unique<AdafactorOptions>(0.125)));
    EXPECT_EQ(muon.param_groups()[0].options().get_lr(), 0.5);
    EXPECT_EQ(muon.param_groups()[1].options().get_lr(), 0.25);
    EXPECT_EQ(adafactor.param_groups()[0].options().get_lr(), 0.5);
    EXPECT_EQ(adafactor.param_groups()[1].options().get_lr(), 0.125);
    torch::serialize::OutputArchive archive;
    expect_error([&] { muon.save(archive); }, {"shoal::save"});
  });
}

TEST(Recompute, TrainsAsWithoutAndReducesEachUnitOnce) {
  const auto make = [](bool recomputes) {
    auto net = std::make_shared<Net>();
    auto a = net->register_module("a", Block());
    auto b = net->register_module("b", Block());
    auto c = net->register_module("c", Block());
    const auto three_units = [=](const Tensor& y) { return c->forward(recompute(b, a->forward(y))); };
    net->body = [=](const Tensor& x, int /*rank*/) {
      if (!recomputes) return c->forward(b->forward(a->forward(a->forward(x))));
      // The first input needs no gradient. The second function starts in the unit that the first has left present.
      return recompute(three_units, recompute(a, x));
    };
    return net;
  };
  in_each_mode(2, [&](const Group& world, Mode mode) {
    int built = 0;
    Trial trial(world, mode, [&] { return make(built++ > 0); });
    trial.train(2);
    const auto before = trial.model.counters().reductions;
    trial.model.backward_and_step(trial.model(batch_of(0, 9)).sum(), *trial.optimizer);
    EXPECT_LE(trial.model.counters().reductions - before, 4);
    trial.reference->forward(batch_of(0, 9)).sum().backward();
    trial.step();
    trial.train(1, [](const Trial::Forward& forward, int rank, int step) {
      recompute(forward, batch_of(rank, step)).square().mean().backward();
    });
  });
}

TEST(Recompute, RepeatsRandomNumbersAndAutocastAndKeepsNoActivations) {
  run_processes(1, [](int /*rank*/) {
    nn::Linear layer(kWidth, kWidth);
    std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> activations;
    const auto body = [&](const Tensor& x, const Tensor& absent) {
      const Tensor hidden = torch::dropout(layer(x), 0.5, true);
      activations.push_back(hidden.storage().getWeakStorageImpl());
      return std::vector{hidden.sin(), hidden.cos(), hidden.argmax(1), absent.defined() ? absent : x * 2};
    };
    std::vector<std::vector<Tensor>> results;
    for (const bool recomputes : {false, true}) {
      torch::manual_seed(0);
      layer->zero_grad();
      const Tensor x = batch_of(0, 0).requires_grad_();
      at::autocast::set_autocast_enabled(at::kCPU, true);
      const std::vector<Tensor> outputs = recomputes ? recompute(body, x, Tensor()) : body(x, {});
      at::autocast::set_autocast_enabled(at::kCPU, false);
      EXPECT_EQ(activations.back().expired(), recomputes);
      const Tensor between = torch::rand(3);
      (outputs[0].sum() + outputs[3].sum()).backward();
      results.push_back({outputs[0], x.grad(), layer->weight.grad(), between, torch::rand(3)});
    }
    EXPECT_TRUE(std::ranges::equal(results[0], results[1], &Tensor::equal));

    const Tensor x = batch_of(0, 0).requires_grad_();
    expect_error([&] { torch::autograd::grad({recompute(layer, x).sum()}, {x}); }, {"plain backward"});
    expect_error([&] { recompute([](const Tensor& y) { return y.relu_(); }, x * 1); }, {"must not write"});
    expect_error([&] { recompute([z = x * 1](const Tensor& y) { return y + z; }, x); }, {"among the inputs"});
  });
}

}  // namespace parallel
}  // namespace
}  // namespace shoal::test
