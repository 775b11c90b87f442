#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shoal/backend/group.hpp"

// Small questions that ranks settle together. Each is a collective over some groups in turn, which work on `device`.
// With one group for each axis of a mesh, the answer covers the whole mesh.
namespace shoal::fsdp {

/// In place. `tensor` may lie on another device.
void maximum_over(std::span<const Group> groups, c10::Device device, const std::string& label,
                  const at::Tensor& tensor);

/// The least and the greatest of the numbers that ranks have given.
struct Bounds {
  static constexpr std::int64_t kNone = std::numeric_limits<std::int64_t>::min();
  std::int64_t negated_least = kNone;
  std::int64_t greatest = kNone;

  static Bounds of(std::uint64_t number) {
    const auto value = static_cast<std::int64_t>(number & std::numeric_limits<std::int64_t>::max());
    return {-value, value};
  }
  bool is_empty() const { return greatest == kNone; }
  bool differ() const { return !is_empty() && -negated_least != greatest; }
};

void combine(std::span<Bounds> bounds, std::span<const Group> groups, c10::Device device, const std::string& label);
std::vector<bool> on_any_rank(std::vector<bool> flags, std::span<const Group> groups, c10::Device device,
                              const std::string& label);
/// The place of the first number that is not the same on all ranks.
std::optional<std::size_t> first_difference(const std::vector<std::uint64_t>& numbers, const std::vector<Group>& groups,
                                            c10::Device device, const std::string& label);

/// Local. It covers all the bytes, whatever the strides and the device.
std::uint64_t digest_of_values(const at::Tensor& tensor);

}  // namespace shoal::fsdp
