// Meshes, placements and regions, against lists of indices.
#include <algorithm>
#include <numeric>
#include <random>
#include <stdexcept>

#include "fsdp/trial.hpp"
#include "shoal/fsdp/mesh.hpp"

namespace shoal::test {
namespace {

using Indices = std::vector<std::int64_t>;

Indices indices_of(const std::vector<Range>& runs) {
  Indices indices;
  for (const Range& run : runs) {
    EXPECT_TRUE(run.count > 0 && (indices.empty() || run.first > indices.back() + 1));
    for (std::int64_t index = run.first; index < run.end(); ++index) indices.push_back(index);
  }
  return indices;
}

/// Deals out equal hands of whole blocks, until the indices run out.
Indices hand_of(const Indices& all, int ranks, int rank, std::int64_t block = 1) {
  std::int64_t each = block;
  while (each * ranks < std::ssize(all)) each += block;
  Indices hand;
  for (std::int64_t at = 0; at < std::ssize(all); ++at) {
    if (at / each == rank) hand.push_back(all[at]);
  }
  return hand;
}

struct Geometry {
  Geometry(unsigned seed, bool with_stripes) {
    std::mt19937 random(seed);
    const auto upto = [&](unsigned most) { return static_cast<int>(random() % (most + 1)); };
    for (int dims = 1 + upto(1); dims > 0; --dims) shape.push_back(upto(25));
    for (int axes = 1 + upto(2); axes > 0; --axes) {
      sizes.push_back(1 + upto(2));
      const int stripes = with_stripes ? 1 + upto(3) : 1;
      const int dim = upto(shape.size() - 1);
      const Placement cut = Placement::strided_shard(dim, stripes).in_blocks_of(upto(3) == 0 ? 3 : 1);
      placements.push_back(upto(3) == 0 ? Placement::replicate() : cut);
    }
  }

  std::vector<std::vector<int>> coordinates() const {
    std::vector<std::vector<int>> all{{}};
    for (const int size : sizes) {
      for (const std::vector<int>& start : std::exchange(all, {})) {
        for (int rank = 0; rank < size; ++rank) all.emplace_back(start).push_back(rank);
      }
    }
    return all;
  }

  Region region(const std::vector<int>& coordinate) const { return region_of(shape, placements, sizes, coordinate); }

  Indices shape;
  std::vector<int> sizes;
  std::vector<Placement> placements;
};

TEST(Geometry, AxesCutInTheirOrder) {
  for (unsigned seed = 0; seed < 500; ++seed) {
    const Geometry drawn(seed, /*with_stripes=*/false);
    for (const std::vector<int>& coordinate : drawn.coordinates()) {
      for (std::int64_t dim = 0; dim < std::ssize(drawn.shape); ++dim) {
        Indices left(drawn.shape[dim]);
        std::iota(left.begin(), left.end(), 0);
        for (std::size_t axis = 0; axis < drawn.sizes.size(); ++axis) {
          const Placement& cut = drawn.placements[axis];
          if (cut.is_shard() && cut.dim() == dim)
            left = hand_of(left, drawn.sizes[axis], coordinate[axis], cut.block());
        }
        ASSERT_EQ(indices_of(drawn.region(coordinate)[dim]), left) << "seed " << seed;
      }
    }
  }
}

TEST(Geometry, EveryElementLiesOnceInEachReplica) {
  for (unsigned seed = 0; seed < 500; ++seed) {
    Geometry drawn(seed, /*with_stripes=*/true);
    if (drawn.shape.size() == 1) drawn.shape.push_back(1);
    std::vector<int> holders(drawn.shape[0] * drawn.shape[1]);
    for (const std::vector<int>& coordinate : drawn.coordinates()) {
      const Region region = drawn.region(coordinate);
      for (const std::int64_t row : indices_of(region[0])) {
        for (const std::int64_t column : indices_of(region[1])) ++holders[row * drawn.shape[1] + column];
      }
    }
    int replicas = 1;
    for (std::size_t axis = 0; axis < drawn.sizes.size(); ++axis) {
      replicas *= drawn.placements[axis].is_replicate() ? drawn.sizes[axis] : 1;
    }
    ASSERT_EQ(holders, std::vector<int>(holders.size(), replicas)) << "seed " << seed;
  }
}

TEST(Geometry, ShardLastDividesWhatTheOtherAxesLeave) {
  int described = 0;
  for (unsigned seed = 0; seed < 1000; ++seed) {
    const bool with_stripes = seed % 2 == 0;
    Geometry without(seed, with_stripes);
    const std::size_t axis = seed / 2 % without.sizes.size();
    without.placements[axis] = Placement::replicate();
    const std::optional<Placement> found = shard_last(without.shape, without.placements, without.sizes, axis, 0);
    ASSERT_TRUE(found || with_stripes) << "seed " << seed;
    if (!found) continue;
    described += with_stripes ? 1 : 0;
    Geometry with = without;
    with.placements[axis] = *found;
    for (const std::vector<int>& coordinate : with.coordinates()) {
      ASSERT_EQ(indices_of(with.region(coordinate)[0]),
                hand_of(indices_of(without.region(coordinate)[0]), with.sizes[axis], coordinate[axis]))
          << "seed " << seed;
    }
  }
  EXPECT_GT(described, 400);
  EXPECT_LT(described, 500);
}

TEST(Geometry, StripesAndMistakes) {
  const auto region = [](const Placement& placement, int rank) {
    return region_of(Indices{12, 2}, std::vector{placement}, std::vector{2}, std::vector{rank});
  };
  EXPECT_EQ(region(Placement::strided_shard(-2, 3), 1), (Region{{{2, 2}, {6, 2}, {10, 2}}, {{0, 2}}}));
  EXPECT_EQ(region(Placement::shard(0).in_blocks_of(4), 1), (Region{{{8, 4}}, {{0, 2}}}));
  EXPECT_EQ(c10::str(Placement::strided_shard(1, 3), Placement::shard(0)), "StridedShard(1, split_factor=3)Shard(0)");
  expect_error([&] { region(Placement::shard(2), 0); }, {"2 dimensions", "dimension 2"});
  expect_error([&] { region(Placement::shard(0), 2); }, {"no rank 2"});
  EXPECT_THROW(Placement::strided_shard(0, 0), std::invalid_argument);
  EXPECT_THROW(Placement::replicate().in_blocks_of(2), std::invalid_argument);
}

TEST(Geometry, MeshMakesGroupsAndPutsTensorsTogether) {
  run_ranks(4, [](const Group& world) {
    const int rank = world.rank();
    const auto members = [&](const MeshAxis& axis) {
      const torch::Tensor all = axis.group.all_gather(torch::tensor(rank, torch::kLong));
      return Indices(all.data_ptr<std::int64_t>(), all.data_ptr<std::int64_t>() + all.numel());
    };
    const Mesh mesh(world, {{"data", -1}, {"tensor", 2}});
    EXPECT_EQ(mesh.coordinate(), (std::vector{rank / 2, rank % 2}));
    EXPECT_EQ(members(mesh["data"]), (Indices{rank % 2, rank % 2 + 2}));
    EXPECT_EQ(members(mesh.regroup({"tensor", "data"}, {{"all", -1}})["all"]), (Indices{0, 2, 1, 3}));
    EXPECT_EQ(mesh.regroup({"data", "tensor"}, {{"all", 4}})["all"].group.backend(), world.backend());
    EXPECT_EQ(mesh.regroup({"data"}, {{"again", 2}})["again"].group.backend(), mesh["data"].group.backend());

    const torch::Tensor whole = torch::arange(35.0).view({5, 7}).neg().to(torch::kBFloat16);
    for (const Placement& second : {Placement::strided_shard(0, 3), Placement::shard(-1), Placement::partial()}) {
      const TensorSpec spec(mesh, {Placement::shard(0), second}, {5, 7});
      EXPECT_TRUE(spec.full_tensor(spec.local_part(whole)).equal(whole)) << second;
    }
    expect_error([&] { Mesh(world, {{"data", 3}, {"tensor", -1}}); }, {"data=3, tensor=-1", "4 ranks"});
    expect_error([&] { Mesh(world, {{"a", 2}, {"a", 2}}); }, {"'a' is named twice"});
    expect_error([&] { mesh["pipeline"]; }, {"no axis 'pipeline'", "'data', 'tensor'"});
    expect_error([&] { Mesh(mesh.axes()).regroup({"data"}, {{"b", 2}}); }, {"made from groups"});
  });
}

}  // namespace
}  // namespace shoal::test
