#include "checkpoint/format/tensor.hpp"

#include <utility>

#include "checkpoint/format/fail.hpp"

namespace shoal::checkpoint {
namespace {

/// Zero for a dtype that is not known.
int width_of(std::string_view dtype) {
  // C32 and C128 are Shoal's own: safetensors has no name for them.
  static constexpr std::pair<std::string_view, int> kSizes[] = {
      {"F32", 4},     {"BF16", 2},    {"F16", 2},         {"F64", 8},         {"BOOL", 1}, {"U8", 1},  {"I8", 1},
      {"U16", 2},     {"I16", 2},     {"U32", 4},         {"I32", 4},         {"U64", 8},  {"I64", 8}, {"F8_E4M3", 1},
      {"F8_E5M2", 1}, {"F8_E8M0", 1}, {"F8_E4M3FNUZ", 1}, {"F8_E5M2FNUZ", 1}, {"C32", 4},  {"C64", 8}, {"C128", 16}};
  for (const auto& [name, bytes] : kSizes) {
    if (name == dtype) return bytes;
  }
  return 0;
}

}  // namespace

bool TensorType::is_known() const { return width_of(dtype) > 0; }

std::int64_t TensorType::element_bytes() const {
  if (const int width = width_of(dtype); width > 0) return width;
  fail(Kind::Unfit, "the dtype ", dtype.substr(0, 32), " is not supported");
}

std::int64_t TensorType::elements() const {
  if (shape.size() > kMaxDimensions) fail(Kind::Damaged, "a shape has over ", kMaxDimensions, " dimensions");
  const auto limit = kMaxBytes / std::max(width_of(dtype), 1);
  std::int64_t product = 1;
  bool empty = false;
  for (const auto size : shape) {
    if (size < 0 || size > limit / product) fail(Kind::Damaged, "the shape ", to_string(shape), " is too large");
    empty = empty || size == 0;
    product *= std::max<std::int64_t>(size, 1);
  }
  return empty ? 0 : product;
}

std::string to_string(const Shape& shape) {
  std::string text;
  for (const auto size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

bool tiles(std::vector<Range> ranges, std::int64_t total) {
  std::sort(ranges.begin(), ranges.end());
  std::int64_t next = 0;
  for (const Range& range : ranges) {
    if (range.count == 0) continue;
    if (range.first != next || range.count < 0 || range.count > total - next) return false;
    next = range.end();
  }
  return next == total;
}

}  // namespace shoal::checkpoint
