#include <gtest/gtest.h>
#include <torch/torch.h>

#include <cstring>
#include <map>
#include <random>
#include <string>

#include "checkpoint/format/export_plan.hpp"
#include "checkpoint/format/recipe_json.hpp"
#include "checkpoint/scratch.hpp"

namespace shoal::checkpoint {
namespace {

/// Makes a recipe at random, and beside it the tensor that LibTorch makes by the same steps.
class RandomRecipe {
 public:
  RandomRecipe(unsigned seed, at::ScalarType dtype) : random_(seed), dtype_(dtype) {}

  std::int64_t below(std::int64_t bound) { return static_cast<std::int64_t>(random_() % bound); }

  std::pair<Json, at::Tensor> make(const Shape& shape, int depth) {
    Json json{{"shape", shape}};
    const auto step = depth == 0 ? 0 : 1 + below(8);
    if (step == 0) {
      json["source"] = std::to_string(sources.size());
      return {json, sources[json["source"]] = torch::randint(1, 127, shape, dtype_)};
    }
    if (step == 1) {
      json["zeros"] = true;
      return {json, torch::zeros(shape, dtype_)};
    }
    const auto dimension = below(std::ssize(shape));
    if (step < 5) {
      Shape first = shape;
      Shape second = shape;
      second[dimension] -= first[dimension] = below(shape[dimension] + 1);
      const auto [left, left_tensor] = make(first, depth - 1);
      const auto [right, right_tensor] = make(second, depth - 1);
      json.update({{"join", {left, right}}, {"dimension", dimension}});
      return {json, torch::cat({left_tensor, right_tensor}, dimension)};
    }
    const auto start = below(3);
    const auto stride = 1 + below(2);
    const auto swapped = below(std::ssize(shape));
    Shape larger = shape;
    larger[dimension] = start + shape[dimension] * stride;
    std::swap(larger[0], larger[swapped]);
    const auto [input, tensor] = make(larger, depth - 1);
    const at::Tensor view = tensor.contiguous().transpose(0, swapped).slice(dimension, start, std::nullopt, stride);
    json.update({{"view", input}, {"offset", view.storage_offset()}, {"strides", view.strides().vec()}});
    return {json, view.clone(at::MemoryFormat::Contiguous)};
  }

  std::map<std::string, at::Tensor> sources;

 private:
  std::mt19937 random_;
  at::ScalarType dtype_;
};

TEST(Recipe, AnyRangeOfAnyRecipeIsWhatLibTorchMakes) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    torch::manual_seed(seed);
    RandomRecipe random(seed, std::vector{at::kChar, at::kShort, at::kInt, at::kLong}[seed % 4]);
    Shape shape(1 + random.below(3));
    for (auto& size : shape) size = 1 + random.below(20);
    const auto [json, expected] = random.make(shape, 1 + static_cast<int>(random.below(3)));
    const auto width = expected.element_size();
    const auto first = random.below(expected.numel() + 1);
    const Range range{first, random.below(expected.numel() - first + 1)};

    const ReadSource read = [&](const std::string& name, Range wanted, char* destination) {
      const at::Tensor part = random.sources.at(name).view(-1).narrow(0, wanted.first, wanted.count);
      std::memcpy(destination, part.data_ptr(), part.nbytes());
    };
    const at::Tensor made = torch::full({range.count}, -1, expected.dtype());
    assemble(parse_recipe(parse_json(json.dump())), range, width, read, [&](std::int64_t done, std::string_view bytes) {
      bytes.copy(static_cast<char*>(made.data_ptr()) + done, bytes.size());
    });
    EXPECT_TRUE(made.equal(expected.flatten().narrow(0, range.first, range.count))) << json;
  }
}

TEST(Recipe, AShardOfATransposedTensorReadsOnlyItsColumnsAcrossPortions) {
  const at::Tensor stored = torch::arange(2048 * 8192, at::kInt).view({2048, 8192});
  const Recipe transposed = parse_recipe(parse_json(
      R"({"shape": [8192, 2048], "offset": 0, "strides": [1, 8192], "view": {"shape": [2048, 8192], "source": "w"}})"));
  const at::Tensor shard = torch::empty({3000, 2048}, at::kInt);
  std::int64_t elements_read = 0;
  const ReadSource read = [&](const std::string&, Range wanted, char* destination) {
    std::memcpy(destination, stored.data_ptr<int>() + wanted.first, wanted.count * 4);
    elements_read += wanted.count;
  };
  assemble(transposed, {std::int64_t{100} * 2048, shard.numel()}, 4, read, [&](auto done, std::string_view bytes) {
    bytes.copy(static_cast<char*>(shard.data_ptr()) + done, bytes.size());
  });
  EXPECT_TRUE(shard.equal(stored.t().narrow(0, 100, 3000)));
  EXPECT_EQ(elements_read, shard.numel());
}

TEST(Recipe, OnesThatReachOutsideTheirInputsAreRefused) {
  const auto refused = [](const std::string& members, const char* words) {
    const std::string input = R"({"shape": [2, 3], "source": "w"})";
    std::string text = R"({"shape": [2, 3], )" + members + "}";
    for (auto at = text.find('@'); at != text.npos; at = text.find('@')) text.replace(at, 1, input);
    return test::refuses([&] { parse_recipe(parse_json(text)); }, CheckpointError::Kind::Damaged, words);
  };
  EXPECT_TRUE(refused(R"("view": @, "offset": 1, "strides": [3, 1])", "beyond its input"));
  EXPECT_TRUE(refused(R"("view": @, "offset": 0, "strides": [1, 72057594037927936])", "beyond its input"));
  EXPECT_TRUE(refused(R"("view": @, "offset": 0, "strides": [1])", "a stride for each"));
  EXPECT_TRUE(refused(R"("join": [@, @], "dimension": 0)", "does not fit"));
  EXPECT_TRUE(refused(R"("join": [], "dimension": 0)", "do not fill"));
  EXPECT_TRUE(refused(R"("join": [@], "dimension": 2)", "no dimension 2"));
}

TEST(Export, OnlyAPartWithOneTensorExceedsTheLimit) {
  using Parts = std::vector<std::vector<std::size_t>>;
  EXPECT_EQ(divide_into_parts({4, 6, 1, 30, 2, 0}, 10), (Parts{{0, 1}, {2}, {3}, {4, 5}}));
  EXPECT_EQ(divide_into_parts({}, 10), Parts(1));
}

}  // namespace
}  // namespace shoal::checkpoint
