#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>

#include "fsdp/gradients/gradients.hpp"
#include "fsdp/runtime/context.hpp"

// Reduces the gradient of a large matrix from the *factors* that autograd would have built it from, so that no rank
// holds it whole. Both functions are collectives for a piece that may_factor(), and add to the piece's target.
namespace shoal::fsdp {

struct FactoringLimits {
  /// Of the matrix.
  std::int64_t least_bytes = std::int64_t{1} << 20;
  /// Of a matrix whose factors are not stacked.
  std::int64_t least_chunked_bytes = std::int64_t{4} << 20;
  /// Of a chunk, which has some rows of every rank's. It is still in cache when its owners read it.
  std::int64_t chunk_bytes = std::int64_t{4} << 20;
  /// For each rank in a chunk. Fewer would make the product slow.
  std::int64_t least_rows = 128;
  /// Ranks stack their factors if reading those costs each less than reading this many matrices.
  double stacked_share = 2;
};

/// Only tests change them, before any model runs, so that small models take these paths.
FactoringLimits& factoring_limits();

/// Whether the piece is a large matrix that is cut by rows on one host. It is the same on all ranks.
bool may_factor(const UnitState& unit, std::size_t piece);
/// Whether such a piece gains from it in a product, where the factors of all ranks have `height` rows together.
bool is_worth_factoring(const UnitState& unit, std::size_t piece, std::int64_t height);

/// The gradient is `left` transposed, times `right`. With undefined tensors it is zero.
struct Product {
  at::Tensor left;
  at::Tensor right;
};

/// The gradient of an embedding's table. With undefined tensors it is zero.
struct Lookup {
  at::Tensor indices;
  at::Tensor output_gradient;
  std::int64_t padding_index = -1;
  bool scales_by_frequency = false;
};

/// Stacks all ranks' factors if they are small. Otherwise it reduces their products, one chunk after another.
void reduce_factored(Gradients& gradients, std::size_t piece, const Product& product, Context& context);
/// Reduces only the rows that some rank looked up.
void reduce_factored(Gradients& gradients, std::size_t piece, const Lookup& lookup, Context& context);

}  // namespace shoal::fsdp
