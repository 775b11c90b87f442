#include "shoal/fsdp/parallel_layers.hpp"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/stack.h>

#include <stdexcept>

#include "shoal/fsdp/collectives.hpp"

namespace shoal {
namespace {

Placement inner_cut(std::int64_t dim, const ParallelOptions& options) {
  return Placement::shard(dim).in_blocks_of(options.block);
}

ParallelOptions checked(const ParallelOptions& options) {
  if (!options.outer.is_partial() && !(options.outer.is_shard() && options.outer.dim() == -1)) return options;
  throw std::invalid_argument(
      c10::str("ParallelOptions::outer must keep the features whole, but is ", options.outer, "."));
}

/// Every rank goes on to use the input for its own features.
at::Tensor share_input(const at::Tensor& input, const Group& group, const ParallelOptions& options) {
  return redistribute(input, group, options.outer, Placement::replicate(), {.partial_gradient = true});
}

at::Tensor finish_columns(const at::Tensor& part, const Group& group, const ParallelOptions& options,
                          std::int64_t features) {
  if (!options.whole_inner) return part;
  return redistribute(part, group, inner_cut(-1, options), Placement::replicate(), {.length = features});
}

at::Tensor lies_in(const at::Tensor& indices, Range range) { return indices.ge(range.first) & indices.lt(range.end()); }

}  // namespace

ColumnParallelLinearImpl::ColumnParallelLinearImpl(const torch::nn::Linear& whole, const MeshAxis& axis,
                                                   const ParallelOptions& options)
    : group_(axis.group), options_(checked(options)), features_(whole->weight.size(0)) {
  expect_same_data(axis);
  weight = register_part("weight", whole->weight, {axis}, {inner_cut(0, options)});
  if (whole->bias.defined()) bias = register_part("bias", whole->bias, {axis}, {inner_cut(0, options)});
}

at::Tensor ColumnParallelLinearImpl::prepare_input(const at::Tensor& input) const {
  return share_input(input, group_, options_);
}

at::Tensor ColumnParallelLinearImpl::project(const at::Tensor& prepared) const {
  return finish_columns(at::linear(prepared, weight, bias), group_, options_, features_);
}

RowParallelLinearImpl::RowParallelLinearImpl(const torch::nn::Linear& whole, const MeshAxis& axis,
                                             const ParallelOptions& options)
    : group_(axis.group), options_(checked(options)) {
  expect_same_data(axis);
  weight = register_part("weight", whole->weight, {axis}, {inner_cut(1, options)});
  if (!whole->bias.defined()) return;
  bias = register_part("bias", whole->bias, {axis}, {Placement::replicate()});
  if (options.outer.is_shard()) sum_gradients({bias}, axis);
}

at::Tensor RowParallelLinearImpl::forward(const at::Tensor& input) {
  const at::Tensor part =
      options_.whole_inner ? redistribute(input, group_, Placement::replicate(), inner_cut(-1, options_)) : input;
  const at::Tensor sum = redistribute(at::linear(part, weight), group_, Placement::partial(), options_.outer);
  // Under autocast the product is narrower than the bias.
  return bias.defined() ? sum + bias.to(sum.scalar_type()) : sum;
}

VocabParallelEmbeddingImpl::VocabParallelEmbeddingImpl(const torch::nn::Embedding& whole, const MeshAxis& axis,
                                                       const ParallelOptions& options)
    : group_(axis.group), options_(checked(options)), embedding_(whole->options) {
  embedding_._weight(at::Tensor());
  if (embedding_.max_norm() || embedding_.scale_grad_by_freq()) {
    throw std::invalid_argument("A VocabParallelEmbedding takes no max_norm and no scale_grad_by_freq.");
  }
  expect_same_data(axis);
  weight = register_part("weight", whole->weight, {axis}, {inner_cut(0, options)});
  if (owned_rows(embedding_.num_embeddings(), group_.size(), group_.size() - 1, options.block).count == 0) {
    throw std::invalid_argument(c10::str("A vocabulary of ", embedding_.num_embeddings(), " leaves the last of ",
                                         group_.size(), " ranks no rows."));
  }
}

at::Tensor VocabParallelEmbeddingImpl::forward(const at::Tensor& indices) {
  const std::int64_t size = embedding_.num_embeddings();
  const Range own = owned_rows(size, group_.size(), group_.rank(), options_.block);
  std::int64_t padding = embedding_.padding_idx() ? (*embedding_.padding_idx() + size) % size - own.first : -1;
  if (padding < 0 || padding >= own.count) padding = -1;
  if (group_.size() == 1) return at::embedding(weight, indices, padding, false, embedding_.sparse());

  at::_assert_async(lies_in(indices, {0, size}).all(), "An index lies outside the embedding's vocabulary.");
  const at::Tensor elsewhere = lies_in(indices, own).logical_not();
  const at::Tensor rows = (indices - own.first).masked_fill(elsewhere, 0);
  const at::Tensor found = at::embedding(weight, rows, padding, false, embedding_.sparse());
  return redistribute(found.masked_fill(elsewhere.unsqueeze(-1), 0), group_, Placement::partial(), options_.outer);
}

at::Tensor VocabParallelEmbeddingImpl::logits(const at::Tensor& hidden) const {
  const at::Tensor part = at::linear(share_input(hidden, group_, options_), weight);
  return finish_columns(part, group_, options_, embedding_.num_embeddings());
}

// The ranks exchange three numbers for each target: their highest logit, their sum of exponentials relative to that,
// and the target's logit if it is theirs.
at::Tensor parallel_cross_entropy(const at::Tensor& logits, const at::Tensor& labels, const Group& group,
                                  std::int64_t classes, const ParallelCrossEntropyOptions& options) {
  if (!c10::isIntegralType(labels.scalar_type(), /*includeBool=*/false)) {
    throw std::invalid_argument(c10::str("The labels must be integers, not ", labels.scalar_type(), "."));
  }
  const at::Tensor targets = labels.to(c10::kLong);
  const bool all_have_classes =
      classes > 0 && options.block > 0 && owned_rows(classes, group.size(), group.size() - 1, options.block).count > 0;
  const Range own = all_have_classes ? owned_rows(classes, group.size(), group.rank(), options.block) : Range();
  if (!all_have_classes || logits.dim() == 0 || logits.size(-1) != own.count ||
      logits.sizes().slice(0, logits.dim() - 1) != targets.sizes()) {
    throw std::invalid_argument(c10::str("Logits of shape ", logits.sizes(), " are not this rank's part of ", classes,
                                         " classes for targets of shape ", targets.sizes(), ". Each of the ",
                                         group.size(), " ranks must have some."));
  }
  const at::Tensor ignored = targets.eq(options.ignore_index);
  at::_assert_async((lies_in(targets, {0, classes}) | ignored).all(), "A target lies outside the classes.");

  const at::Tensor wide = logits.to(c10::promoteTypes(logits.scalar_type(), c10::kFloat));
  if (group.size() == 1) {
    const at::Tensor loss = at::cross_entropy_loss(wide.reshape({-1, classes}), targets.flatten(), {},
                                                   options.reduction, options.ignore_index);
    return options.reduction == at::Reduction::None ? loss.view(targets.sizes()) : loss;
  }
  const at::Tensor elsewhere = lies_in(targets, own).logical_not();
  const at::Tensor columns = (targets - own.first).masked_fill(elsewhere, 0).unsqueeze(-1);
  const at::Tensor chosen = wide.gather(-1, columns).squeeze(-1).masked_fill(elsewhere, 0);
  // A rank's classes may all be masked with -inf, which must not give NaN, in the sum or in its gradient.
  const at::Tensor peak = wide.detach().amax(-1, /*keepdim=*/true);
  const at::Tensor sum = (wide - peak.nan_to_num(std::nullopt, std::nullopt, 0)).exp_().sum(-1);
  const at::Tensor all = redistribute(at::stack({peak.squeeze(-1), sum, chosen}).unsqueeze(0), group,
                                      Placement::shard(0), Placement::replicate());
  const at::Tensor peaks = all.select(1, 0).detach();
  const at::Tensor highest = peaks.amax(0);
  const at::Tensor total = (all.select(1, 1) * (peaks - highest).exp()).sum(0);
  at::Tensor losses = (total.log() + (highest - all.select(1, 2).sum(0))).masked_fill(ignored, 0);
  if (options.reduction == at::Reduction::None) return losses;
  return options.reduction == at::Reduction::Sum ? losses.sum() : losses.sum() / ignored.logical_not().sum();
}

}  // namespace shoal
