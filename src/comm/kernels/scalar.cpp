#include <cmath>
#include <cstring>

#include "comm/kernels/kernels.hpp"
#include "comm/kernels/small_float.hpp"

namespace shoal::comm {
namespace {

template <class T>
T read_raw(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

SmallFloat small_format(DataType type) {
  using Specials = SmallFloat::Specials;
  switch (type) {
    case DataType::BFloat16:
      return {16, 7, 127, Specials::Ieee};
    case DataType::Float8E4M3:
      return {8, 3, 7, Specials::TopIsNan};
    case DataType::Float8E5M2:
      return {8, 2, 15, Specials::Ieee};
    case DataType::Float8E4M3Fnuz:
      return {8, 3, 8, Specials::ZeroIsNan};
    case DataType::Float8E5M2Fnuz:
      return {8, 2, 16, Specials::ZeroIsNan};
    default:
      return {16, 10, 15, Specials::Ieee};
  }
}

double read_real(DataType type, const std::byte* from) {
  if (type == DataType::Float64) return read_raw<double>(from);
  if (type == DataType::Float32) return read_raw<float>(from);
  const SmallFloat format = small_format(type);
  return format.decode(format.bits == 8 ? read_raw<std::uint8_t>(from) : read_raw<std::uint16_t>(from));
}

void write_real(DataType type, std::byte* to, double value) {
  const auto single = static_cast<float>(value);
  if (type == DataType::Float64) {
    std::memcpy(to, &value, sizeof value);
  } else if (type == DataType::Float32) {
    std::memcpy(to, &single, sizeof single);
  } else {
    const std::uint32_t code = small_format(type).encode(single);
    std::memcpy(to, &code, size_of(type));
  }
}

template <class Real>
Real combine_real(ReduceOp op, Real a, Real b) {
  if (op == ReduceOp::Product) return a * b;
  if (op == ReduceOp::Min) return b < a || std::isnan(b) ? b : a;
  if (op == ReduceOp::Max) return b > a || std::isnan(b) ? b : a;
  return a + b;
}

template <class Real>
void reduce_real_element(const Formula& formula, const Operands& operands, std::size_t offset, std::byte* output) {
  Real total = 0;
  for (int k = 0; k < operands.input_count; ++k) {
    auto term = static_cast<Real>(read_real(formula.input, operands.inputs[k] + offset));
    if (operands.factors) term *= static_cast<Real>(operands.factors[k]);
    total = k == 0 ? term : combine_real(formula.op, total, term);
  }
  total = total / static_cast<Real>(formula.divisor) * static_cast<Real>(formula.scale);
  write_real(formula.output, output, operands.accumulate ? read_real(formula.output, output) + total : total);
}

template <class Real>
void multiply_complex_element(const Formula& formula, const Operands& operands, std::size_t offset, std::byte* output) {
  const DataType in = component_of(formula.input);
  const DataType out = component_of(formula.output);
  Real real = 0;
  Real imaginary = 0;
  for (int k = 0; k < operands.input_count; ++k) {
    const auto a = static_cast<Real>(read_real(in, operands.inputs[k] + offset));
    const auto b = static_cast<Real>(read_real(in, operands.inputs[k] + offset + size_of(in)));
    const Real next_real = k == 0 ? a : real * a - imaginary * b;
    imaginary = k == 0 ? b : real * b + imaginary * a;
    real = next_real;
  }
  write_real(out, output, real);
  write_real(out, output + size_of(out), imaginary);
}

void average_integer_element(const Formula& formula, const Operands& operands, std::size_t offset, std::byte* output) {
  const DataType type = formula.input;
  const std::size_t size = size_of(type);
  const bool extend_sign = type == DataType::Int8 || type == DataType::Int16 || type == DataType::Int32;
  const std::uint64_t sign = extend_sign ? std::uint64_t{1} << (8 * size - 1) : 0;
  std::uint64_t total = 0;
  for (int k = 0; k < operands.input_count; ++k) {
    std::uint64_t term = 0;
    std::memcpy(&term, operands.inputs[k] + offset, size);
    total += (term ^ sign) - sign;
  }
  total = type == DataType::UInt64 ? total / formula.divisor : static_cast<std::int64_t>(total) / formula.divisor;
  std::memcpy(output, &total, size_of(formula.output));
}

}  // namespace

void reduce_scalar(const Formula& formula, const Operands& operands) {
  auto* element = average_integer_element;
  const DataType accumulator = accumulator_of(formula.input, formula.op);
  if (accumulator == DataType::Float32) element = reduce_real_element<float>;
  if (accumulator == DataType::Float64) element = reduce_real_element<double>;
  if (accumulator == DataType::Complex64) element = multiply_complex_element<float>;
  if (accumulator == DataType::Complex128) element = multiply_complex_element<double>;
  const std::size_t input_size = size_of(formula.input);
  const std::size_t output_size = size_of(formula.output);
  for (std::size_t i = 0; i < operands.count; ++i) {
    element(formula, operands, i * input_size, operands.output + i * output_size);
  }
  if (operands.mirror) std::memcpy(operands.mirror, operands.output, operands.count * output_size);
}

}  // namespace shoal::comm
