#include "fsdp/optim/adafactor.hpp"

#include <ATen/Dispatch.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <c10/core/GradMode.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>
#include <utility>

#include "fsdp/geometry/region_copies.hpp"
#include "fsdp/runtime/collectives.hpp"

namespace shoal::fsdp {
namespace {

at::Tensor sum_of_squares(const at::Tensor& tensor, std::optional<std::int64_t> dim = std::nullopt) {
  const c10::ScalarType wide = c10::promoteTypes(tensor.scalar_type(), c10::kFloat);
  return (dim ? at::linalg_vector_norm(tensor, 2, *dim, /*keepdim=*/true, wide)
              : at::linalg_vector_norm(tensor, 2, std::nullopt, /*keepdim=*/false, wide))
      .square_();
}

/// The region in a tensor that was summed along `dim`, which counts from the last.
Region collapsed(Region region, std::int64_t dim) {
  region.end()[dim] = {{0, 1}};
  return region;
}

/// This rank's term of the squared gradient's sums along `dim`.
at::Tensor factor_term(const SteppedShard& shard, std::int64_t dim) {
  const at::Tensor own = sum_of_squares(shard.gradient, dim);
  std::vector<std::int64_t> shape = shard.spec.shape();
  shape.end()[dim] = 1;
  at::Tensor term = own.new_zeros(shape);
  copy_into_region(term, collapsed(shard.spec.region(), dim), own);
  return term;
}

double epsilon_of(c10::ScalarType dtype) {
  return AT_DISPATCH_FLOATING_TYPES_AND2(c10::kHalf, c10::kBFloat16, dtype, "Adafactor",
                                         [] { return static_cast<double>(std::numeric_limits<scalar_t>::epsilon()); });
}

void update_moments(const SteppedShard& shard, const std::vector<at::Tensor>& sums, AdafactorParamState& state,
                    double weight) {
  if (sums.size() == 1) {
    state.variance().lerp_(shard.gradient.square(), weight);
    return;
  }
  for (const std::int64_t dim : {-1, -2}) {
    const at::Tensor mean = sums[-dim].div_(shard.spec.shape().end()[dim]).to(shard.gradient.scalar_type());
    at::Tensor& factor = dim == -1 ? state.row_var() : state.col_var();
    // A load leaves it on the CPU, in the dtype that was saved.
    factor = factor.defined() ? factor.to(mean.options()) : mean.new_zeros(mean.sizes());
    factor.lerp_(mean, weight);
  }
}

at::Tensor scaled_gradient(const SteppedShard& shard, const AdafactorParamState& state, double floor) {
  at::Tensor moment;
  if (const Region& region = shard.spec.region(); region.size() < 2) {
    moment = state.variance().clone();
  } else {
    const at::Tensor mean = state.row_var().mean(-2, /*keepdim=*/true).clamp_min_(floor);
    moment = take_region(state.row_var(), collapsed(region, -1))
                 .mul(take_region(state.col_var(), collapsed(region, -2)))
                 .div_(take_region(mean, collapsed(collapsed(region, -1), -2)));
  }
  return moment.clamp_min_(floor * floor).rsqrt_().mul_(shard.gradient);
}

}  // namespace

void check_options(const AdafactorOptions& options) {
  const auto [floor, least_scale] = options.eps();
  if (!(options.lr() >= 0 && options.weight_decay() >= 0 && floor.value_or(0) >= 0 && least_scale >= 0 &&
        options.beta2_decay() <= 0 && options.d() >= 1)) {
    throw std::invalid_argument(
        "Adafactor's lr, weight_decay and eps must not be negative, beta2_decay must not be positive, and d must be at "
        "least 1.");
  }
}

void sum_over_shards(std::span<const SteppedShard> shards, std::span<const std::vector<at::Tensor>> terms) {
  struct Batch {
    std::vector<Group> groups;
    c10::Device device;
    std::vector<at::Tensor> terms;
  };
  std::vector<Batch> batches;
  for (std::size_t index = 0; index < shards.size(); ++index) {
    const std::vector<Group> groups = shards[index].spec.cutting_groups();
    if (groups.empty()) continue;
    auto batch = std::ranges::find_if(batches, [&](const Batch& each) {
      return std::ranges::equal(each.groups, groups, {}, &Group::backend, &Group::backend);
    });
    if (batch == batches.end()) batch = batches.insert(batch, {groups, shards[index].device});
    batch->terms.insert(batch->terms.end(), terms[index].begin(), terms[index].end());
  }
  for (const Batch& batch : batches) {
    std::vector<at::Tensor> flat(batch.terms.size());
    std::ranges::transform(batch.terms, flat.begin(),
                           [&](const at::Tensor& term) { return term.flatten().to(batch.device); });
    const at::Tensor sums = at::cat(flat);
    Collectives collectives(batch.device);
    for (const Group& group : batch.groups)
      collectives.wait(collectives.all_reduce(group, "sum Adafactor's squares", sums));
    std::int64_t first = 0;
    for (const at::Tensor& term : batch.terms) {
      term.copy_(sums.narrow(0, std::exchange(first, first + term.numel()), term.numel()).view(term.sizes()));
    }
  }
}

std::vector<std::vector<at::Tensor>> sums_of_squares(std::span<const SteppedShard> shards) {
  const c10::NoGradGuard no_grad;
  std::vector<std::vector<at::Tensor>> sums;
  for (const SteppedShard& shard : shards) {
    sums.push_back({sum_of_squares(shard.parameter)});
    if (shard.parameter.dim() > 1)
      sums.back().insert(sums.back().end(), {factor_term(shard, -1), factor_term(shard, -2)});
  }
  sum_over_shards(shards, sums);
  return sums;
}

void step_adafactor(std::span<const SteppedShard> shards, std::span<AdafactorParamState> states,
                    const AdafactorOptions& options) {
  if (shards.empty()) return;
  const c10::NoGradGuard no_grad;
  const auto [given_floor, least_scale] = options.eps();
  const double floor = given_floor ? *given_floor : epsilon_of(shards.front().parameter.scalar_type());
  const std::vector<std::vector<at::Tensor>> sums = sums_of_squares(shards);
  // An update is computed twice, so that no second copy of the gradients is held.
  std::vector<std::vector<at::Tensor>> update_sums;
  for (std::size_t index = 0; index < shards.size(); ++index) {
    AdafactorParamState& state = states[index];
    update_moments(shards[index], sums[index], state, std::pow(++state.step(), options.beta2_decay()));
    update_sums.push_back({sum_of_squares(scaled_gradient(shards[index], state, floor))});
  }
  sum_over_shards(shards, update_sums);
  for (std::size_t index = 0; index < shards.size(); ++index) {
    const SteppedShard& shard = shards[index];
    const auto numel = static_cast<double>(std::max<std::int64_t>(c10::multiply_integers(shard.spec.shape()), 1));
    const auto rms = [&](const std::vector<at::Tensor>& sum) { return std::sqrt(sum.front().item<double>() / numel); };
    const double relative = std::min(options.lr(), 1 / std::sqrt(states[index].step()));
    const double length =
        std::max(least_scale, rms(sums[index])) * relative / std::max(1.0, rms(update_sums[index]) / options.d());
    shard.parameter.mul_(1 - options.lr() * options.weight_decay())
        .add_(scaled_gradient(shard, states[index], floor), options.maximize() ? length : -length);
  }
}

}  // namespace shoal::fsdp
