#pragma once

#include <ATen/core/Tensor.h>

#include "shoal/fsdp/mesh.hpp"

namespace shoal::fsdp {

/// A shard as the optimizers of either language describe it. The tensors are this rank's local ones.
struct SteppedShard {
  TensorSpec spec;
  /// Where the mesh's groups work. An offloaded shard lies elsewhere.
  c10::Device device;
  at::Tensor parameter;
  at::Tensor gradient;
};

}  // namespace shoal::fsdp
