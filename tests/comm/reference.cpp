#include "reference.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>

namespace shoal::comm::test {
namespace {

/// A narrow floating type, as the list of its finite magnitudes. Rounding is a search in that list.
struct Narrow {
  Narrow(int bits, int fraction, int bias, unsigned finite, bool infinite)
      : sign(1U << (bits - 1)), has_infinity(infinite) {
    for (unsigned code = 0; code <= finite; ++code) {
      const int exponent = static_cast<int>(code >> fraction);
      const double part = std::ldexp(code % (1U << fraction), -fraction);
      values.push_back(exponent == 0 ? std::ldexp(part, 1 - bias) : std::ldexp(1 + part, exponent - bias));
    }
  }

  unsigned overflow() const { return values.size() - 1; }
  bool has_negative_zero() const { return overflow() != sign; }

  double value(unsigned code) const {
    const unsigned magnitude = code % sign;
    if (code == sign && !has_negative_zero()) return NAN;
    if (magnitude > overflow() || (magnitude == overflow() && !has_infinity)) return NAN;
    return (code >= sign ? -1 : 1) * (magnitude == overflow() ? INFINITY : values[magnitude]);
  }

  unsigned code(double number) const {
    if (std::isnan(number)) return has_infinity ? overflow() + 1 : overflow();
    const double size = std::abs(number);
    unsigned nearest = std::min<unsigned>(std::ranges::lower_bound(values, size) - values.begin(), overflow());
    if (nearest > 0) {
      const double middle = (values[nearest - 1] + values[nearest]) / 2;
      if (size < middle || (size == middle && nearest % 2 == 1)) --nearest;
    }
    return std::signbit(number) && (nearest > 0 || has_negative_zero()) ? nearest | sign : nearest;
  }

  unsigned sign;
  bool has_infinity;
  std::vector<double> values;  // The last is the first that is too large.
};

const Narrow& narrow_type(DataType type) {
  static const std::map<DataType, Narrow> kNarrow = {
      {DataType::Float16, {16, 10, 15, 0x7c00, true}},    {DataType::BFloat16, {16, 7, 127, 0x7f80, true}},
      {DataType::Float8E4M3, {8, 3, 7, 0x7f, false}},     {DataType::Float8E5M2, {8, 2, 15, 0x7c, true}},
      {DataType::Float8E4M3Fnuz, {8, 3, 8, 0x80, false}}, {DataType::Float8E5M2Fnuz, {8, 2, 16, 0x80, false}}};
  return kNarrow.at(type);
}

DataType real_part(DataType type) {
  if (type == DataType::Complex32) return DataType::Float16;
  if (type == DataType::Complex64) return DataType::Float32;
  return type == DataType::Complex128 ? DataType::Float64 : type;
}

std::uint64_t bits_at(const Bytes& bytes, DataType type, std::size_t index) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &bytes[index * size_of(type)], size_of(type));
  return bits;
}

void append_bits(Bytes& bytes, DataType type, std::uint64_t bits) {
  for (std::size_t i = 0; i < size_of(type); ++i) bytes.push_back(static_cast<std::byte>(bits >> (8 * i)));
}

double real_at(const Bytes& bytes, DataType type, std::size_t index) {
  const std::uint64_t bits = bits_at(bytes, type, index);
  if (type == DataType::Float64) return std::bit_cast<double>(bits);
  return type == DataType::Float32 ? std::bit_cast<float>(static_cast<std::uint32_t>(bits))
                                   : narrow_type(type).value(bits);
}

void append_real(Bytes& bytes, DataType type, double value) {
  const auto single = static_cast<float>(value);
  if (type == DataType::Float64) return append_bits(bytes, type, std::bit_cast<std::uint64_t>(value));
  append_bits(bytes, type,
              type == DataType::Float32 ? std::bit_cast<std::uint32_t>(single) : narrow_type(type).code(single));
}

template <class Value>
Value fold(const std::vector<std::vector<int>>& hosts, const std::function<Value(int)>& term,
           const std::function<Value(Value, Value)>& combine) {
  std::vector<Value> level;
  for (const std::vector<int>& host : hosts) {
    level.push_back(term(host[0]));
    for (std::size_t i = 1; i < host.size(); ++i) level.back() = combine(level.back(), term(host[i]));
  }
  // Neighbours merge from the front, until the count is the next lower power of two, and so on down to one.
  while (level.size() > 1) {
    const std::size_t target = std::bit_floor(level.size() - 1);
    for (std::size_t i = 0; level.size() > target; ++i) {
      level[i] = combine(level[i], level[i + 1]);
      level.erase(level.begin() + static_cast<std::ptrdiff_t>(i) + 1);
    }
  }
  return level[0];
}

template <class Real>
Bytes reduce_reals(const Problem& problem, const std::vector<Bytes>& inputs, const std::vector<std::vector<int>>& hosts,
                   const Bytes& addend) {
  using Pair = std::pair<Real, Real>;
  const DataType in = real_part(problem.type);
  const DataType out = real_part(problem.output_type);
  const std::size_t width = in == problem.type ? 1 : 2;
  Bytes result;
  for (std::size_t i = 0; i < inputs[0].size() / size_of(in); i += width) {
    const auto term = [&](int rank) {
      const auto factor = static_cast<Real>(problem.factors[rank]);
      return Pair(static_cast<Real>(real_at(inputs[rank], in, i)) * factor,
                  static_cast<Real>(real_at(inputs[rank], in, i + width - 1)) * factor);
    };
    const auto combine = [&](Pair a, Pair b) -> Pair {
      if (problem.op <= ReduceOp::Average) return {a.first + b.first, a.second + b.second};
      if (width == 2) return {a.first * b.first - a.second * b.second, a.first * b.second + a.second * b.first};
      if (problem.op == ReduceOp::Product) return {a.first * b.first, 0};
      if (std::isnan(a.first) || std::isnan(b.first)) return {NAN, 0};
      return {problem.op == ReduceOp::Min ? std::min(a.first, b.first) : std::max(a.first, b.first), 0};
    };
    const Pair total = fold<Pair>(hosts, term, combine);
    for (std::size_t part = 0; part < width; ++part) {
      Real value = part == 0 ? total.first : total.second;
      if (problem.op == ReduceOp::Average) value /= static_cast<Real>(inputs.size());
      value *= static_cast<Real>(problem.scale);
      append_real(result, out, addend.empty() ? value : real_at(addend, out, i) + value);
    }
  }
  return result;
}

Bytes reduce_integers(const Problem& problem, const std::vector<Bytes>& inputs,
                      const std::vector<std::vector<int>>& hosts) {
  const DataType type = problem.type;
  const bool is_signed = to_string(type).starts_with("int");
  const int unused = 64 - 8 * static_cast<int>(size_of(type));
  Bytes result;
  for (std::size_t i = 0; i < inputs[0].size() / size_of(type); ++i) {
    const auto term = [&](int rank) -> std::uint64_t {
      const std::uint64_t bits = bits_at(inputs[rank], type, i);
      return is_signed ? static_cast<std::int64_t>(bits << unused) >> unused : bits;
    };
    const auto combine = [&](std::uint64_t a, std::uint64_t b) {
      const bool less = is_signed ? static_cast<std::int64_t>(a) < static_cast<std::int64_t>(b) : a < b;
      const std::array results = {
          type == DataType::Bool ? a | b : a + b, a + b, a * b, less ? a : b, less ? b : a, a & b, a | b, a ^ b};
      return results.at(static_cast<std::size_t>(problem.op));
    };
    auto total = fold<std::uint64_t>(hosts, term, combine);
    if (problem.op == ReduceOp::Average)
      total = is_signed ? static_cast<std::int64_t>(total) / std::ssize(inputs) : total / inputs.size();
    append_bits(result, type, total);
  }
  return result;
}

}  // namespace

Problem random_problem(std::mt19937_64& random, int ranks, bool may_cast) {
  const std::array common = {DataType::Float32, DataType::BFloat16, DataType::Float16, DataType::Float64};
  Problem problem{.factors = std::vector(ranks, 1.0)};
  do {
    problem.type = random() % 2 == 0 ? common.at(random() % 4) : static_cast<DataType>(1 + random() % 20);
    problem.op = static_cast<ReduceOp>(random() % 2 == 0 ? random() % 2 : random() % 8);
  } while (!can_reduce(problem.type, problem.op));
  const bool castable = std::ranges::count(common, problem.type) > 0;
  problem.output_type = may_cast && castable && random() % 2 == 0 ? common.at(random() % 4) : problem.type;
  if (problem.type >= DataType::Float16 && problem.op <= ReduceOp::Average) {
    if (may_cast && random() % 2 == 0) problem.scale = 0.3;
    if (random() % 4 == 0)
      std::ranges::generate(problem.factors,
                            [&] { return random() % 2 == 0 ? 1.0 : 0.1 * static_cast<double>(random() % 20); });
  }
  return problem;
}

Bytes random_values(std::mt19937_64& random, DataType type, std::size_t count) {
  const DataType part = real_part(type);
  Bytes bytes;
  for (std::size_t i = 0; i < count * size_of(type) / size_of(part); ++i) {
    if (type < DataType::Float16) {
      append_bits(bytes, type, type == DataType::Bool ? random() % 2 : random());
    } else {
      append_real(
          bytes, part,
          std::ldexp(static_cast<double>(static_cast<std::int64_t>(random())), -61 - static_cast<int>(random() % 8)));
    }
  }
  return bytes;
}

Bytes reference_reduce(const Problem& problem, const std::vector<Bytes>& inputs,
                       const std::vector<std::vector<int>>& hosts, const Bytes& addend) {
  if (problem.type < DataType::Float16) return reduce_integers(problem, inputs, hosts);
  if (real_part(problem.type) == DataType::Float64) return reduce_reals<double>(problem, inputs, hosts, addend);
  return reduce_reals<float>(problem, inputs, hosts, addend);
}

bool same_values(DataType type, const Bytes& a, const Bytes& b) {
  if (a == b || a.size() != b.size() || type < DataType::Float16) return a == b;
  const DataType part = real_part(type);
  for (std::size_t i = 0; i < a.size() / size_of(part); ++i) {
    if (bits_at(a, part, i) != bits_at(b, part, i) &&
        !(std::isnan(real_at(a, part, i)) && std::isnan(real_at(b, part, i))))
      return false;
  }
  return true;
}

}  // namespace shoal::comm::test
