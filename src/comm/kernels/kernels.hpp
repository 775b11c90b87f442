#pragma once

#include <cstddef>
#include <vector>

#include "shoal/comm/types.hpp"

namespace shoal::comm {

/// What a reduction computes: inputs of type `input` combine by `op`, first to last, in their accumulator type. The
/// result is divided by `divisor`, multiplied by `scale`, and rounded once to `output`.
struct Formula {
  DataType input = DataType::Float32;
  DataType output = DataType::Float32;
  ReduceOp op = ReduceOp::Sum;
  int divisor = 1;
  double scale = 1.0;
  /// See ReduceScatterList. Only ExtentKernels looks at it.
  bool one_by_one = false;
};

struct Operands {
  const std::byte* const* inputs = nullptr;
  int input_count = 0;
  const double* factors = nullptr;  ///< One for each input, or null if all are 1.
  std::byte* output = nullptr;      ///< May equal an input.
  std::byte* mirror = nullptr;      ///< If set, receives a second copy of the output. May equal an input.
  std::size_t count = 0;
  bool accumulate = false;
};

/// The loops that touch every byte, compiled once for each instruction set. All sets give the same bits.
struct Kernels {
  const char* name;
  void (*copy)(std::byte* to, const std::byte* from, std::size_t bytes);
  /// A copy that bypasses the cache, for destinations too large to stay in it.
  void (*copy_non_temporal)(std::byte* to, const std::byte* from, std::size_t bytes);
  /// Returns false, having done nothing, if the formula has no vector form.
  bool (*try_reduce)(const Formula& formula, const Operands& operands);
};

extern const Kernels kBaselineKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;

/// Those that this processor can run, worst first.
std::vector<const Kernels*> supported_kernels();

/// The type in which partial results are kept, and in which they travel between hosts.
DataType accumulator_of(DataType type, ReduceOp op);
/// That of a complex type's two parts. Any other type is its own.
DataType component_of(DataType type);

void reduce(const Kernels& kernels, const Formula& formula, const Operands& operands);

/// Handles the formulas that have no vector form: 8-bit floats, complex products, integer averages, and casts to or
/// from Float64.
void reduce_scalar(const Formula& formula, const Operands& operands);

}  // namespace shoal::comm
