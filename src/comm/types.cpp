#include "shoal/comm/types.hpp"

#include <array>

namespace shoal::comm {
namespace {

enum class Family : std::uint8_t { Opaque, Bool, Integer, Real, Complex };

struct TypeFacts {
  std::string_view name;
  std::size_t size;
  Family family;
};

constexpr std::array<TypeFacts, 21> kTypes = {{
    {"byte", 1, Family::Opaque},          {"bool", 1, Family::Bool},
    {"int8", 1, Family::Integer},         {"uint8", 1, Family::Integer},
    {"int16", 2, Family::Integer},        {"uint16", 2, Family::Integer},
    {"int32", 4, Family::Integer},        {"uint32", 4, Family::Integer},
    {"int64", 8, Family::Integer},        {"uint64", 8, Family::Integer},
    {"float16", 2, Family::Real},         {"bfloat16", 2, Family::Real},
    {"float32", 4, Family::Real},         {"float64", 8, Family::Real},
    {"complex32", 4, Family::Complex},    {"complex64", 8, Family::Complex},
    {"complex128", 16, Family::Complex},  {"float8_e4m3fn", 1, Family::Real},
    {"float8_e5m2", 1, Family::Real},     {"float8_e4m3fnuz", 1, Family::Real},
    {"float8_e5m2fnuz", 1, Family::Real},
}};

constexpr std::array<std::string_view, 8> kOpNames = {"SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"};

const TypeFacts& facts(DataType type) { return kTypes.at(static_cast<std::size_t>(type)); }

}  // namespace

std::size_t size_of(DataType type) { return facts(type).size; }

std::string_view to_string(DataType type) { return facts(type).name; }

std::string_view to_string(ReduceOp op) { return kOpNames.at(static_cast<std::size_t>(op)); }

bool can_reduce(DataType type, ReduceOp op) {
  switch (facts(type).family) {
    case Family::Opaque:
      return false;
    case Family::Bool:
      return op != ReduceOp::Average;
    case Family::Integer:
      return true;
    case Family::Real:
      return op <= ReduceOp::Max;
    case Family::Complex:
      return op <= ReduceOp::Product;
  }
  return false;
}

}  // namespace shoal::comm
