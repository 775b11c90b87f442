#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "fsdp/unit/region.hpp"
#include "shoal/backend/group.hpp"

// For optimizers that need whole matrices.
namespace shoal::fsdp {

/// A tensor that the ranks of a mesh hold between them.
struct SpreadTensor {
  /// This rank's region. Contiguous.
  at::Tensor local;
  std::vector<std::int64_t> shape;
  /// For each of the mesh's dimensions, or nothing where its ranks hold the same.
  std::vector<std::optional<Cut>> cuts;
};

/// A collective. Brings each tensor, whole, to one rank of the mesh, calls `transform` with its index there, and leaves
/// every rank's region of the result in `local`. The result keeps the shape and the dtype, which all tensors share.
///
/// The tensors go in rounds, largest first, in which each rank gets one. `mesh` has this rank's group for each of its
/// dimensions, and they work on `device`.
void transform_whole_tensors(std::span<const Group> mesh, c10::Device device, std::span<const SpreadTensor> tensors,
                             const std::function<at::Tensor(std::size_t, const at::Tensor&)>& transform);

}  // namespace shoal::fsdp
