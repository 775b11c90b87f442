#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "fsdp/nn/model_shards.hpp"

namespace shoal::fsdp {

/// A collective. See ShardedModel::clip_grad_norm.
at::Tensor clip_gradients(std::span<const ModelShard> shards, const Mesh& mesh, c10::Device device, double max_norm,
                          double norm_type);

}  // namespace shoal::fsdp
