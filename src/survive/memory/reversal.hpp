#pragma once

#include <c10/core/ScalarType.h>

#include <array>
#include <cstddef>
#include <cstdint>

#include "fsdp/runtime/fused_batch.hpp"

/// Takes a step of AdamW back, to the bit, with one byte for each element in place of a copy.
///
/// Solving the step for the old values gives them but for a few roundings. An element's *code* says how many units in
/// the last place its three estimates are off. About one value in a hundred is too far off, and is kept as an *escape*.
namespace shoal::survival {

/// The parameter, the average and the square.
inline constexpr std::size_t kChangedOperands = 3;
/// The most of each operand that one call takes.
inline constexpr std::int64_t kTileBytes = 16 << 10;

struct Tile {
  c10::ScalarType dtype = c10::kFloat;
  fsdp::AdamSettings settings;
  std::int64_t count = 0;
  std::array<std::byte*, kChangedOperands> before{};
  std::array<std::byte*, kChangedOperands> after{};
  const std::byte* gradient = nullptr;
  std::uint8_t* codes = nullptr;
  /// The bytes from this tile to the one that its thread will take in the next chunk.
  std::int64_t stride = 0;
};

/// Writes the codes and the escapes, and returns the bytes of the latter, which are at most those of `before`.
std::int64_t encode_step(const Tile& tile, std::byte* escapes);
/// Writes `before`.
void decode_step(const Tile& tile, const std::byte* escapes);

}  // namespace shoal::survival
