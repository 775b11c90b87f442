#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <numeric>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "shoal/fsdp/region.hpp"

namespace shoal::checkpoint {

using Shape = std::vector<std::int64_t>;

inline constexpr std::size_t kMaxDimensions = 64;
/// The most bytes in a tensor or a file. It is low enough that sums of a few sizes cannot overflow.
inline constexpr std::int64_t kMaxBytes = std::int64_t{1} << 56;

/// A tensor's dtype, by its name in safetensors, and its whole shape.
struct TensorType {
  std::string dtype;
  Shape shape;

  bool is_known() const;
  /// These throw for a shape beyond the limits, and sizes in bytes also for a dtype that is not known.
  std::int64_t element_bytes() const;
  std::int64_t elements() const;
  std::int64_t bytes() const { return elements() * element_bytes(); }

  bool operator==(const TensorType&) const = default;
  auto fields() { return std::tie(dtype, shape); }
};

std::string to_string(const Shape& shape);
/// Of the sizes from that dimension on.
inline std::int64_t product_from(const Shape& shape, std::size_t dimension) {
  return std::reduce(shape.begin() + std::ptrdiff_t(dimension), shape.end(), std::int64_t{1}, std::multiplies());
}

/// Here, consecutive elements of a tensor in row-major order, or consecutive bytes of a file.
using shoal::Range;

inline Range intersect(Range a, Range b) {
  const auto first = std::max(a.first, b.first);
  return {first, std::max<std::int64_t>(std::min(a.end(), b.end()) - first, 0)};
}

/// Receives the bytes that start `done` bytes into what was asked for. They are whole elements.
using Sink = std::function<void(std::int64_t done, std::string_view bytes)>;

inline Sink copy_to(char* destination) {
  return [destination](std::int64_t done, std::string_view bytes) { bytes.copy(destination + done, bytes.size()); };
}
inline void ignore_bytes(std::int64_t /*done*/, std::string_view /*bytes*/) {}

/// Whether every index below `total` lies in exactly one of the ranges, and no other index in any.
bool tiles(std::vector<Range> ranges, std::int64_t total);

}  // namespace shoal::checkpoint
