#pragma once

#include <cstddef>
#include <random>
#include <vector>

#include "shoal/comm/types.hpp"

/// Reductions one element at a time, sharing no code with the library.
namespace shoal::comm::test {

using Bytes = std::vector<std::byte>;

struct Problem {
  DataType type = DataType::Float32;
  DataType output_type = DataType::Float32;
  ReduceOp op = ReduceOp::Sum;
  double scale = 1.0;
  std::vector<double> factors;  ///< One for each rank.
};

Problem random_problem(std::mt19937_64& random, int ranks, bool may_cast);
/// Finite values, of sizes that make rounding depend on the order of operations.
Bytes random_values(std::mt19937_64& random, DataType type, std::size_t count);

/// Ranks combine in order within each of `hosts`, and the hosts pairwise. `addend`, if not empty, is added last.
Bytes reference_reduce(const Problem& problem, const std::vector<Bytes>& inputs,
                       const std::vector<std::vector<int>>& hosts, const Bytes& addend = {});

/// Equal bits, except that any NaN equals any other.
bool same_values(DataType type, const Bytes& a, const Bytes& b);

}  // namespace shoal::comm::test
