#include "comm/kernels/kernels.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "reference.hpp"

namespace shoal::comm::test {
namespace {

void expect_kernels_match_reference(const Problem& problem, const std::vector<Bytes>& inputs, const Bytes& addend) {
  std::vector<int> order(inputs.size());
  std::iota(order.begin(), order.end(), 0);
  const Bytes expected = reference_reduce(problem, inputs, {order}, addend);
  std::vector<const std::byte*> pointers(inputs.size());
  std::ranges::transform(inputs, pointers.begin(), [](const Bytes& input) { return input.data(); });
  const int count = static_cast<int>(inputs.size());
  const Formula formula{problem.type, problem.output_type, problem.op, problem.op == ReduceOp::Average ? count : 1,
                        problem.scale};
  for (const Kernels* kernels : supported_kernels()) {
    Bytes output = addend.empty() ? Bytes(expected.size()) : addend;
    Bytes mirror(expected.size());
    reduce(*kernels, formula,
           {pointers.data(), count, problem.factors.data(), output.data(), mirror.data(),
            inputs[0].size() / size_of(problem.type), !addend.empty()});
    EXPECT_TRUE(same_values(problem.output_type, output, expected))
        << kernels->name << ": " << to_string(problem.op) << " of " << to_string(problem.type) << " into "
        << to_string(problem.output_type);
    EXPECT_EQ(output, mirror);
  }
}

TEST(Kernels, MatchTheReferenceOnArbitraryBitPatterns) {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    const int ranks = 1 + static_cast<int>(random() % 5);
    const Problem problem = random_problem(random, ranks, true);
    const std::size_t count = 1 + random() % 150;
    // Random bytes give infinities, NaNs and subnormals.
    const bool wild = problem.type != DataType::Bool && trial % 2 == 0;
    std::vector<Bytes> inputs(ranks);
    for (Bytes& input : inputs) {
      input = wild ? random_values(random, DataType::UInt8, count * size_of(problem.type))
                   : random_values(random, problem.type, count);
    }
    const bool accumulate = problem.type >= DataType::Float16 && problem.type <= DataType::Float64 && trial % 3 == 0;
    expect_kernels_match_reference(problem, inputs,
                                   accumulate ? random_values(random, problem.output_type, count) : Bytes());
  }
}

TEST(Kernels, ConvertEveryHalfAndRoundEveryMidpoint) {
  Bytes all;
  Bytes next;
  for (unsigned code = 0; code < 0x10000; ++code) {
    all.insert(all.end(), {static_cast<std::byte>(code), static_cast<std::byte>(code >> 8)});
    next.insert(next.end(), {static_cast<std::byte>(code + 1), static_cast<std::byte>((code + 1) >> 8)});
  }
  for (const DataType type : {DataType::Float16, DataType::BFloat16}) {
    expect_kernels_match_reference({type, DataType::Float32, ReduceOp::Sum, 1.0, {1.0}}, {all}, {});
    expect_kernels_match_reference({type, type, ReduceOp::Average, 1.0, {1.0, 1.0}}, {all, next}, {});
  }
}

TEST(Kernels, CopyExactlyTheBytesAskedFor) {
  std::mt19937_64 random(2);
  const Bytes source = random_values(random, DataType::UInt8, 6000);
  for (const Kernels* kernels : supported_kernels()) {
    for (int trial = 0; trial < 300; ++trial) {
      const auto from = static_cast<std::ptrdiff_t>(random() % 130);
      const auto to = static_cast<std::ptrdiff_t>(random() % 130);
      const std::size_t bytes = random() % 5000;
      Bytes target(source.size());
      Bytes expected(source.size());
      std::copy_n(source.begin() + from, bytes, expected.begin() + to);
      (trial % 2 == 0 ? kernels->copy : kernels->copy_non_temporal)(target.data() + to, source.data() + from, bytes);
      ASSERT_TRUE(target == expected) << kernels->name << ", " << bytes << " bytes";
    }
  }
}

}  // namespace
}  // namespace shoal::comm::test
