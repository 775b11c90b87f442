#pragma once

#include <ATen/core/Reduction.h>
#include <ATen/core/Tensor.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/pimpl.h>

#include <cstdint>
#include <optional>

#include "shoal/fsdp/mesh.hpp"
#include "shoal/fsdp/parallel_module.hpp"

// Tensor parallelism: the ranks along one axis of a mesh see the same batch, and each holds a part of a layer.
//
// A layer is made from an ordinary one, of which it keeps this rank's part, under the same names. So it starts from
// the values that one process would have, and checkpoints and published weights fit both. Sizes need not divide.
//
//     up = shoal::ColumnParallelLinear(torch::nn::Linear(width, hidden), mesh["tensor"]);
//     down = shoal::RowParallelLinear(torch::nn::Linear(hidden, width), mesh["tensor"]);
//     y = down(torch::gelu(up(x)));  // One all-reduce, and another in backward.
namespace shoal {

/// What a layer has on its two sides. The *outer* side is the one whose features are whole: the input of a
/// column-parallel layer, and the output of the others. The features of the *inner* side are divided.
struct ParallelOptions {
  /// How the outer side lies. `Placement::shard(1)` is sequence parallelism for [batch, time, features]; the ranks must
  /// then have equal parts of the sequence.
  Placement outer = Placement::replicate();
  /// The inner features are divided in multiples of this, such as the width of an attention head.
  std::int64_t block = 1;
  /// The inner side is whole too: a column-parallel layer gathers its output, and a row-parallel one slices its input.
  bool whole_inner = false;
};

/// Divides the output features, which are the rows of the weight.
class ColumnParallelLinearImpl : public ParallelModule {
 public:
  ColumnParallelLinearImpl(const torch::nn::Linear& whole, const MeshAxis& axis, const ParallelOptions& options = {});

  at::Tensor forward(const at::Tensor& input) { return project(prepare_input(input)); }
  /// The two halves of forward. Layers with one input, such as those of queries, keys and values, can share the first,
  /// and with it one collective.
  at::Tensor prepare_input(const at::Tensor& input) const;
  at::Tensor project(const at::Tensor& prepared) const;

  at::Tensor weight;
  at::Tensor bias;

 private:
  Group group_;
  ParallelOptions options_;
  std::int64_t features_;
};
TORCH_MODULE(ColumnParallelLinear);

/// Divides the input features, and adds up the ranks' products. Every rank has the whole bias.
class RowParallelLinearImpl : public ParallelModule {
 public:
  RowParallelLinearImpl(const torch::nn::Linear& whole, const MeshAxis& axis, const ParallelOptions& options = {});

  at::Tensor forward(const at::Tensor& input);

  at::Tensor weight;
  at::Tensor bias;

 private:
  Group group_;
  ParallelOptions options_;
};
TORCH_MODULE(RowParallelLinear);

/// Divides the vocabulary, which is its inner side. Every rank must get a row. It takes no `max_norm` and no
/// `scale_grad_by_freq`.
class VocabParallelEmbeddingImpl : public ParallelModule {
 public:
  VocabParallelEmbeddingImpl(const torch::nn::Embedding& whole, const MeshAxis& axis,
                             const ParallelOptions& options = {});

  /// Every rank passes all the indices.
  at::Tensor forward(const at::Tensor& indices);
  /// Serves as a column-parallel output layer that is tied to the embedding.
  at::Tensor logits(const at::Tensor& hidden) const;

  at::Tensor weight;

 private:
  Group group_;
  ParallelOptions options_;
  torch::nn::EmbeddingOptions embedding_;
};
TORCH_MODULE(VocabParallelEmbedding);

struct ParallelCrossEntropyOptions {
  std::int64_t ignore_index = -100;
  at::Reduction::Reduction reduction = at::Reduction::Mean;
  /// As the layer's that made the logits.
  std::int64_t block = 1;
};

/// Cross entropy from logits whose last dimension is this rank's part of `classes`, with no gathering of them.
/// `labels` has their other dimensions, and is the same on all ranks. So is the result, which is at least float32.
at::Tensor parallel_cross_entropy(const at::Tensor& logits, const at::Tensor& labels, const Group& group,
                                  std::int64_t classes, const ParallelCrossEntropyOptions& options = {});

}  // namespace shoal
