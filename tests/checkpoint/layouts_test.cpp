// Training in one random layout and resuming in another, against a world of one.
#include <ATen/CPUGeneratorImpl.h>
#include <gtest/gtest.h>
#include <torch/torch.h>

#include <optional>
#include <random>

#include "checkpoint/scratch.hpp"
#include "shoal/checkpoint/checkpoint.hpp"
#include "shoal/fsdp/fully_shard.hpp"
#include "shoal/fsdp/matrix_optimizers.hpp"
#include "shoal/fsdp/parallel_module.hpp"
#include "support/ranks.hpp"

namespace shoal::test {
namespace {
namespace layouts {

using torch::Tensor;
using Sizes = std::vector<std::int64_t>;

constexpr int kBatches = 4;

Tensor drawn(const Sizes& shape, std::size_t seed) {
  return torch::randn(shape, at::detail::createCPUGenerator(seed), torch::kDouble);
}

/// Parameters that the axes "expert" and "tensor" cut at random. The loss is a sum over elements, so parts need not
/// meet.
struct Parts : ParallelModule {
  Parts(const std::vector<Sizes>& shapes, const Mesh& mesh, std::mt19937& random) {
    for (const Sizes& shape : shapes) {
      const auto cut = [&] {
        if (shape.empty() || random() % 3 == 0) return Placement::replicate();
        const auto dim = static_cast<std::int64_t>(random() % shape.size());
        const Placement striped =
            Placement::strided_shard(dim, random() % 2 == 0 ? 1 : 2 + static_cast<int>(random() % 2));
        return striped.in_blocks_of(random() % 4 == 0 ? 2 : 1);
      };
      const Tensor whole = drawn(shape, parameters().size()).requires_grad_();
      register_part("p" + std::to_string(parameters().size()), whole, {mesh["expert"], mesh["tensor"]}, {cut(), cut()});
    }
  }

  /// The data ranks take turns with the batches. An expert also sees those of the other ranks along its axis.
  Tensor forward(const Mesh& mesh, int step) const {
    const Group& experts = mesh["expert"].group;
    const int data_ranks = mesh["data"].group.size() * experts.size();
    Tensor loss = torch::zeros({}, torch::kDouble);
    for (const auto& [part, spec, origin] : declarations().parts) {
      for (int batch = 0; batch < kBatches; ++batch) {
        const int owner = batch % data_ranks;
        const bool sees_all = spec.placements()[0].is_shard();
        if (owner / experts.size() != mesh["data"].group.rank() ||
            (!sees_all && owner % experts.size() != experts.rank()))
          continue;
        loss = loss + (part - spec.local_part(drawn(spec.shape(), 100 + kBatches * step + batch))).pow(4).sum();
      }
    }
    return loss * data_ranks / kBatches;
  }
};

struct Job {
  Job(const Group& world, const std::vector<Sizes>& shapes, unsigned seed)
      : random(seed),
        mesh(draw_mesh(world)),
        model(shard(shapes)),
        muon(model, matrices(true), MuonOptions(0.02)),
        adafactor(model, matrices(false), AdafactorOptions(0.1).weight_decay(0.1)) {}

  Mesh draw_mesh(const Group& world) {
    std::vector<Mesh::AxisSize> axes{{"expert"}, {"data"}, {"tensor"}};
    for (int left = world.size(); left > 1; left /= 2) axes[random() % 3].size *= 2;
    return {world, axes};
  }

  Sharded<Parts> shard(const std::vector<Sizes>& shapes) {
    const auto module = std::make_shared<Parts>(shapes, mesh, random);
    ShardOptions options{.settings = {.shared_weights = random() % 2 == 0}};
    for (const char* axis : {"data", "expert"})
      (random() % 4 == 0 ? options.replicate_axes : options.shard_axes).push_back(axis);
    options.placement = [&](const std::string& /*name*/, c10::IntArrayRef shape) -> ShardPlacement {
      if (shape.empty()) return {};
      if (random() % 6 == 0) return Placement::replicate();
      const Placement cut = Placement::shard(static_cast<std::int64_t>(random() % shape.size()));
      return random() % 4 == 0 ? ShardPlacement(cut, {{"expert", "data"}}) : cut;
    };
    return fully_shard(module, mesh, options);
  }

  /// Muon takes every other matrix.
  std::vector<Tensor> matrices(bool for_muon) const {
    std::vector<Tensor> found;
    int index = 0;
    for (const Tensor& shard : model.parameters()) {
      if ((index++ % 2 == 0 && shard.dim() == 2) == for_muon) found.push_back(shard);
    }
    return found;
  }

  double step(int number) {
    model(mesh, number).backward();
    const auto norm = model.clip_grad_norm(1).item<double>();
    muon.step();
    adafactor.step();
    model.zero_grad();
    return norm;
  }

  std::mt19937 random;
  Mesh mesh;
  Sharded<Parts> model;
  Muon muon;
  Adafactor adafactor;
};

void train_and_resume(const Group& world, const Group& alone, unsigned seed, const std::filesystem::path& folder) {
  std::mt19937 random(seed);
  std::vector<Sizes> shapes;
  for (const int dims : {2, 2, 2, 1, 2, 3, 0}) {
    Sizes& shape = shapes.emplace_back(dims);
    for (std::int64_t& size : shape) size = 1 + static_cast<std::int64_t>(random() % 11);
  }
  Job reference(alone, shapes, 0);
  Job first(world, shapes, random());
  Job second(world, shapes, random());
  for (int step = 0; step < 4; ++step) {
    if (step == 2) {
      save(folder, first.model, {first.muon, first.adafactor});
      load(folder, second.model, {second.muon, second.adafactor});
    }
    const double expected = reference.step(step);
    EXPECT_NEAR((step < 2 ? first : second).step(step), expected, 1e-9 * expected) << "step " << step;
  }
  for (const auto& shard : second.model.named_parameters()) {
    const Tensor whole = second.model.spec(*shard).full_tensor(*shard);
    EXPECT_TRUE(whole.allclose(reference.model.named_parameters()[shard.key()], 1e-9, 1e-9)) << shard.key();
  }
}

TEST(Layouts, TrainAndResumeWithMuonAndAdafactor) {
  const char* wanted = std::getenv("FSDP_TEST_LAYOUTS");
  const unsigned count = wanted != nullptr ? std::stoul(wanted) : 20;
  const Scratch scratch;
  run_ranks(4,
            [&](const Group& world) {
              const Group alone = world.split({world.rank()});
              for (unsigned seed = 0; seed < count; ++seed) {
                SCOPED_TRACE("seed " + std::to_string(seed));
                train_and_resume(world, alone, seed, scratch / "run");
              }
            },
            {.deadline = std::chrono::seconds(100 + count)});
}

TEST(Layouts, ReplicasThatHaveComeApartAreAllKept) {
  const Scratch scratch;
  run_ranks(4, [&](const Group& world) {
    const Mesh mesh(world, {{"copy", 2}, {"shard", 2}});
    const auto build = [&](const ShardOptions& options) {
      torch::manual_seed(0);
      return fully_shard(torch::nn::Embedding(40, 8).ptr(), mesh, options);
    };
    ShardOptions hybrid;
    hybrid.shard_axes = {"shard"};
    hybrid.replicate_axes = {"copy"};
    auto saved = build(hybrid);
    auto loaded = build(hybrid);
    if (world.rank() == 3) saved.parameters()[0].detach().view(-1)[123] += 1;
    save(scratch / "run", saved);
    load(scratch / "run", loaded);
    EXPECT_TRUE(loaded.parameters()[0].equal(saved.parameters()[0]));

    ShardOptions whole_world;
    whole_world.shard_axes = {"copy", "shard"};
    auto without_replicas = build(whole_world);
    EXPECT_TRUE(refuses([&] { load(scratch / "run", without_replicas); }, CheckpointError::Kind::Unfit,
                        "weight had different values"));
    load(scratch / "run", without_replicas, {}, {.take_first_copy = true});
    EXPECT_TRUE(without_replicas.parameters()[0].equal(build(whole_world).parameters()[0]));
  });
}

}  // namespace layouts
}  // namespace
}  // namespace shoal::test
