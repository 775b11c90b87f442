#pragma once

#include <cstddef>

#include "comm/shm/host.hpp"

namespace shoal::comm {

/// The three parts of a reduction that spans hosts. Together they round exactly as the whole would.
struct Formulas {
  explicit Formulas(const WeightedFormula& whole)
      : accumulator(accumulator_of(whole.formula.input, whole.formula.op)),
        inside{{whole.formula.input, accumulator, whole.formula.op}, whole.premultiply},
        between{accumulator, accumulator, whole.formula.op},
        last{accumulator, whole.formula.output, whole.formula.op, whole.formula.divisor, whole.formula.scale} {}

  DataType input() const { return inside.formula.input; }
  /// The size of the partial results for `bytes` of input.
  std::size_t widen(std::size_t bytes) const { return bytes / size_of(input()) * size_of(accumulator); }

  DataType accumulator;
  WeightedFormula inside;
  Formula between;
  Formula last;
};

/// Combines buffers of which all but one hold zeros at each place.
inline constexpr WeightedFormula kOverlay{{DataType::UInt8, DataType::UInt8, ReduceOp::BitOr}};

}  // namespace shoal::comm
