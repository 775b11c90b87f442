#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "comm/kernels/kernels.hpp"

namespace shoal::comm {

template <class T, std::size_t Bytes>
struct VectorOf {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from an alias of a dependent type.
  typedef T Type __attribute__((vector_size(Bytes)));
};

/// The kernels for one instruction set. `Isa` gives the vector width, conversions of Float16, and a non-temporal store.
///
/// Each `Isa` is private to a file with its own compiler flags, and this code calls no function that other files
/// share. Otherwise the linker could pick an AVX copy of that function for a processor without AVX.
template <class Isa>
class VectorKernels {
  static constexpr std::size_t kBytes = Isa::kBytes;
  static constexpr std::size_t kUnroll = 4;
  template <class T>
  using Vector = typename VectorOf<T, kBytes>::Type;
  using Floats = Vector<float>;
  using Words = Vector<std::uint32_t>;
  using Halves = typename VectorOf<std::uint16_t, kBytes / 2>::Type;

  template <class V>
  static V load(const std::byte* from) {
    V value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
  }

  template <class V>
  static void store(std::byte* to, V value) {
    __builtin_memcpy(to, &value, sizeof value);
  }

  /// The processor's own prefetching stops at the end of each page. A short run is likely in a cache, and loses more by
  /// fetching the page after its end.
  static constexpr std::size_t kPageBytes = 4096;
  static constexpr std::size_t kLeastBytesToPrefetch = 24 * kPageBytes;

  template <std::size_t Bytes>
  static void prefetch_next_page(const std::byte* from) {
#pragma GCC unroll 4
    for (std::size_t at = 0; at < Bytes; at += 64) __builtin_prefetch(from + kPageBytes + at);
  }

  // A format reads and writes one vector of accumulators, which takes kStride bytes in memory.
  template <class T>
  struct Plain {
    using Scalar = T;
    static constexpr std::size_t kStride = kBytes;
    static Vector<T> read(const std::byte* from) { return load<Vector<T>>(from); }
    static void write(std::byte* to, Vector<T> value) { store(to, value); }
  };

  struct Half {
    using Scalar = float;
    static constexpr std::size_t kStride = kBytes / 2;
    static Floats read(const std::byte* from) { return Isa::widen(load<Halves>(from)); }
    static void write(std::byte* to, Floats value) { store<Halves>(to, Isa::narrow(value)); }
  };

  struct Brain {
    using Scalar = float;
    static constexpr std::size_t kStride = kBytes / 2;
    static Floats read(const std::byte* from) {
      return __builtin_bit_cast(Floats, Isa::extend(load<Halves>(from)) << 16);
    }
    static void write(std::byte* to, Floats value) {
      const auto bits = __builtin_bit_cast(Words, value);
      const Words nearest_even = (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16;
      const Words quiet_nan = Words{} + 0x7fc0U;
      store<Halves>(to, Isa::truncate((bits & 0x7fffffffU) > 0x7f800000U ? quiet_nan : nearest_even));
    }
  };

  template <ReduceOp Op, class V>
  static V combine(V a, V b) {
    if constexpr (Op == ReduceOp::Sum) return a + b;
    if constexpr (Op == ReduceOp::Product) return a * b;
    // NOLINTBEGIN(misc-redundant-expression): b != b finds NaN.
    if constexpr (Op == ReduceOp::Min) return ((b < a) | (b != b)) ? b : a;
    if constexpr (Op == ReduceOp::Max) return ((b > a) | (b != b)) ? b : a;
    // NOLINTEND(misc-redundant-expression)
    if constexpr (Op == ReduceOp::BitAnd) return a & b;
    if constexpr (Op == ReduceOp::BitOr) return a | b;
    if constexpr (Op == ReduceOp::BitXor) return a ^ b;
  }

  /// Reduces `Width` vectors. `read(k, u)` gives vector u of input k.
  template <class In, class Out, ReduceOp Op, std::size_t Width, class Read>
  [[gnu::always_inline]] static void reduce_vectors(const Formula& formula, const Operands& operands, Read read,
                                                    std::byte* output, std::byte* mirror) {
    using Scalar = typename In::Scalar;
    constexpr bool kReal = std::is_floating_point_v<Scalar>;
    const auto term = [&](int k, std::size_t u) {
      if constexpr (kReal && Op == ReduceOp::Sum) {
        if (operands.factors) return read(k, u) * static_cast<Scalar>(operands.factors[k]);
      }
      return read(k, u);
    };
    Vector<Scalar> total[Width];
#pragma GCC unroll 4
    for (std::size_t u = 0; u < Width; ++u) total[u] = term(0, u);
    for (int k = 1; k < operands.input_count; ++k) {
#pragma GCC unroll 4
      for (std::size_t u = 0; u < Width; ++u) total[u] = combine<Op>(total[u], term(k, u));
    }
#pragma GCC unroll 4
    for (std::size_t u = 0; u < Width; ++u) {
      if constexpr (kReal) {
        if (formula.divisor != 1) total[u] /= static_cast<Scalar>(formula.divisor);
        if (formula.scale != 1.0) total[u] *= static_cast<Scalar>(formula.scale);
        if (operands.accumulate) total[u] = Out::read(output + u * Out::kStride) + total[u];
      }
      Out::write(output + u * Out::kStride, total[u]);
      if (mirror) Out::write(mirror + u * Out::kStride, total[u]);
    }
  }

  // The arguments are copies so that stores through byte pointers cannot alias them.
  template <class In, class Out, ReduceOp Op>
  [[gnu::flatten]] static bool reduce_as(const Formula formula, const Operands operands) {
    constexpr std::size_t kLanes = kBytes / sizeof(typename In::Scalar);
    const std::size_t vectors = operands.count / kLanes;
    std::size_t at = 0;
    const auto read = [&](int k, std::size_t u) { return In::read(operands.inputs[k] + (at + u) * In::kStride); };
    const auto output = [&] { return operands.output + at * Out::kStride; };
    const auto mirror = [&] { return operands.mirror ? operands.mirror + at * Out::kStride : nullptr; };
    const int prefetched = vectors * In::kStride >= kLeastBytesToPrefetch ? operands.input_count : 0;
    for (; at + kUnroll <= vectors; at += kUnroll) {
      for (int k = 0; k < prefetched; ++k)
        prefetch_next_page<kUnroll * In::kStride>(operands.inputs[k] + at * In::kStride);
      reduce_vectors<In, Out, Op, kUnroll>(formula, operands, read, output(), mirror());
    }
    for (; at < vectors; ++at) reduce_vectors<In, Out, Op, 1>(formula, operands, read, output(), mirror());

    // The tail is padded to a vector, so an element's bits do not depend on its position.
    const std::size_t tail = operands.count % kLanes;
    if (tail == 0) return true;
    const auto read_tail = [&](int k, std::size_t /*u*/) {
      std::byte padded[In::kStride] = {};
      copy(padded, operands.inputs[k] + at * In::kStride, tail * (In::kStride / kLanes));
      return In::read(padded);
    };
    const std::size_t tail_bytes = tail * (Out::kStride / kLanes);
    std::byte result[Out::kStride] = {};
    if (operands.accumulate) copy(result, output(), tail_bytes);
    reduce_vectors<In, Out, Op, 1>(formula, operands, read_tail, result, nullptr);
    copy(output(), result, tail_bytes);
    if (operands.mirror) copy(mirror(), result, tail_bytes);
    return true;
  }

  template <class In, class Out>
  static bool reduce_real(const Formula& formula, const Operands& operands) {
    if (formula.op <= ReduceOp::Average) return reduce_as<In, Out, ReduceOp::Sum>(formula, operands);
    if constexpr (std::is_same_v<In, Out>) {
      if (formula.op == ReduceOp::Product) return reduce_as<In, Out, ReduceOp::Product>(formula, operands);
      if (formula.op == ReduceOp::Min) return reduce_as<In, Out, ReduceOp::Min>(formula, operands);
      return reduce_as<In, Out, ReduceOp::Max>(formula, operands);
    }
    return false;
  }

  template <class In>
  static bool reduce_in_float(const Formula& formula, const Operands& operands) {
    if (formula.output == DataType::Float32) return reduce_real<In, Plain<float>>(formula, operands);
    if (formula.output == DataType::Float16) return reduce_real<In, Half>(formula, operands);
    return formula.output == DataType::BFloat16 && reduce_real<In, Brain>(formula, operands);
  }

  template <class T>
  static bool reduce_integer(const Formula& formula, const Operands& operands) {
    using Ordered = Plain<T>;
    using Wrapping = Plain<std::make_unsigned_t<T>>;
    using Bits = Plain<std::uint8_t>;
    Operands bytes = operands;
    bytes.count *= sizeof(T);
    switch (formula.op) {
      case ReduceOp::Sum:
        return reduce_as<Wrapping, Wrapping, ReduceOp::Sum>(formula, operands);
      case ReduceOp::Product:
        return reduce_as<Wrapping, Wrapping, ReduceOp::Product>(formula, operands);
      case ReduceOp::Min:
        return reduce_as<Ordered, Ordered, ReduceOp::Min>(formula, operands);
      case ReduceOp::Max:
        return reduce_as<Ordered, Ordered, ReduceOp::Max>(formula, operands);
      case ReduceOp::BitAnd:
        return reduce_as<Bits, Bits, ReduceOp::BitAnd>(formula, bytes);
      case ReduceOp::BitOr:
        return reduce_as<Bits, Bits, ReduceOp::BitOr>(formula, bytes);
      case ReduceOp::BitXor:
        return reduce_as<Bits, Bits, ReduceOp::BitXor>(formula, bytes);
      default:
        return false;
    }
  }

  static bool reduce_bool(Formula formula, const Operands& operands) {
    if (formula.op == ReduceOp::Sum) formula.op = ReduceOp::Max;
    if (formula.op == ReduceOp::Product) formula.op = ReduceOp::Min;
    return reduce_integer<std::uint8_t>(formula, operands);
  }

  static bool try_reduce(const Formula& formula, const Operands& operands) {
    switch (formula.input) {
      case DataType::Float32:
        return reduce_in_float<Plain<float>>(formula, operands);
      case DataType::Float16:
        return reduce_in_float<Half>(formula, operands);
      case DataType::BFloat16:
        return reduce_in_float<Brain>(formula, operands);
      case DataType::Float64:
        return formula.output == DataType::Float64 && reduce_real<Plain<double>, Plain<double>>(formula, operands);
      case DataType::Bool:
        return reduce_bool(formula, operands);
      case DataType::Int8:
        return reduce_integer<std::int8_t>(formula, operands);
      case DataType::UInt8:
        return reduce_integer<std::uint8_t>(formula, operands);
      case DataType::Int16:
        return reduce_integer<std::int16_t>(formula, operands);
      case DataType::UInt16:
        return reduce_integer<std::uint16_t>(formula, operands);
      case DataType::Int32:
        return reduce_integer<std::int32_t>(formula, operands);
      case DataType::UInt32:
        return reduce_integer<std::uint32_t>(formula, operands);
      case DataType::Int64:
        return reduce_integer<std::int64_t>(formula, operands);
      case DataType::UInt64:
        return reduce_integer<std::uint64_t>(formula, operands);
      default:
        return false;
    }
  }

  /// Copies whole groups of vectors with aligned stores, and the ragged ends with memcpy.
  template <bool NonTemporal>
  static void copy_vectors(std::byte* to, const std::byte* from, std::size_t bytes) {
    constexpr std::size_t kGroup = kUnroll * kBytes;
    std::size_t at = -reinterpret_cast<std::uintptr_t>(to) % 64;
    __builtin_memcpy(to, from, at);
    for (; at + kGroup <= bytes; at += kGroup) {
      if (bytes >= kLeastBytesToPrefetch) prefetch_next_page<kGroup>(from + at);
      Words group[kUnroll];
#pragma GCC unroll 4
      for (std::size_t u = 0; u < kUnroll; ++u) group[u] = load<Words>(from + at + u * kBytes);
#pragma GCC unroll 4
      for (std::size_t u = 0; u < kUnroll; ++u) {
        if constexpr (NonTemporal) {
          Isa::store_non_temporal(to + at + u * kBytes, group[u]);
        } else {
          store(to + at + u * kBytes, group[u]);
        }
      }
    }
    __builtin_memcpy(to + at, from + at, bytes - at);
    if constexpr (NonTemporal) Isa::fence();
  }

  // Above this size glibc's memcpy turns to `rep movsb`, which is many times slower on some AMD processors.
  static constexpr std::size_t kShortCopy = 1024;

  template <bool NonTemporal = false>
  [[gnu::noinline]] static void copy(std::byte* to, const std::byte* from, std::size_t bytes) {
    if (bytes > kShortCopy) {
      copy_vectors<NonTemporal>(to, from, bytes);
    } else {
      __builtin_memcpy(to, from, bytes);
    }
  }

 public:
  static constexpr Kernels named(const char* name) { return {name, copy<false>, copy<true>, try_reduce}; }
};

}  // namespace shoal::comm
