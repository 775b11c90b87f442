#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace shoal::comm {

/// The type of a buffer's elements. Every type can be moved; `can_reduce` says which can be reduced.
enum class DataType : std::uint8_t {
  Byte,  ///< Opaque data.
  Bool,
  Int8,
  UInt8,
  Int16,
  UInt16,
  Int32,
  UInt32,
  Int64,
  UInt64,
  Float16,
  BFloat16,
  Float32,
  Float64,
  Complex32,
  Complex64,
  Complex128,
  Float8E4M3,
  Float8E5M2,
  Float8E4M3Fnuz,
  Float8E5M2Fnuz,
};

/// On Bool, Sum and Max are "or", and Product and Min are "and". Min and Max propagate NaN. Integers wrap, and
/// their Average truncates towards zero.
enum class ReduceOp : std::uint8_t { Sum, Average, Product, Min, Max, BitAnd, BitOr, BitXor };

/// Floating types narrower than 32 bits accumulate in fp32 and are rounded once, at the end.
struct Reduction {
  ReduceOp op = ReduceOp::Sum;
  /// Multiplies this rank's input before a floating Sum or Average. Ranks may pass different values.
  double premultiply = 1.0;
};

std::size_t size_of(DataType type);
bool can_reduce(DataType type, ReduceOp op);
std::string_view to_string(DataType type);
std::string_view to_string(ReduceOp op);

}  // namespace shoal::comm
