#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <functional>
#include <span>

#include "shoal/fsdp/mesh.hpp"

// For optimizers that need whole matrices.
namespace shoal::fsdp {

/// A tensor that the ranks of a mesh hold between them.
struct SpreadTensor {
  /// This rank's region. Contiguous.
  at::Tensor local;
  TensorSpec spec;
};

/// A collective. Brings each tensor, whole, to one rank of the mesh, calls `transform` with its index there, and leaves
/// every rank's region of the result in `local`. The result keeps the shape and the dtype, which all tensors share.
///
/// The tensors share one mesh too, whose groups work on `device`. They go in rounds, largest first, in which each rank
/// gets one.
void transform_whole_tensors(std::span<const SpreadTensor> tensors, c10::Device device,
                             const std::function<at::Tensor(std::size_t, const at::Tensor&)>& transform);

}  // namespace shoal::fsdp
