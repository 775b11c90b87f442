#include "fsdp/optim/muon.hpp"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <vector>

#include "fsdp/gradients/whole_tensors.hpp"

namespace shoal::fsdp {
namespace {

/// Newton-Schulz: X becomes a X + (b X X' + c (X X')^2) X, which drives singular values in (0, 1] towards 1. It works
/// on the wide orientation, whose X X' is the smaller.
at::Tensor orthogonalize(const at::Tensor& matrix, const MuonOptions& options) {
  if (matrix.size(0) > matrix.size(1)) return orthogonalize(matrix.t(), options).t();
  const auto [a, b, c] = options.ns_coefficients();
  at::Tensor x = matrix.div(matrix.norm().clamp_min(options.eps()));
  for (std::int64_t round = 0; round < options.ns_steps(); ++round) {
    const at::Tensor square = x.mm(x.t());
    x = x.addmm(square.addmm(square, square, b, c), x, a);
  }
  return x;
}

double rate_factor(const std::optional<std::string>& rule, c10::IntArrayRef shape) {
  const auto rows = static_cast<double>(shape[0]);
  const auto columns = static_cast<double>(shape[1]);
  if (!rule || rule == "original") return std::sqrt(std::max(1.0, rows / columns));
  if (rule == "match_rms_adamw") return 0.2 * std::sqrt(std::max(rows, columns));
  if (rule == "spectral_unclamped") return std::sqrt(rows / columns);
  throw std::invalid_argument("Muon knows no adjust_lr_fn '" + *rule + "'.");
}

}  // namespace

void check_options(const MuonOptions& options) {
  rate_factor(options.adjust_lr_fn(), {1, 1});
  if (!(options.lr() >= 0 && options.momentum() >= 0 && options.weight_decay() >= 0 && options.ns_steps() >= 0)) {
    throw std::invalid_argument("Muon's lr, momentum, weight_decay and ns_steps must not be negative.");
  }
}

void step_muon(std::span<const SteppedShard> shards, std::span<const at::Tensor> momenta, const MuonOptions& options) {
  const c10::NoGradGuard no_grad;
  std::vector<const Mesh*> done;
  for (const SteppedShard& first : shards) {
    const Mesh& mesh = first.spec.mesh();
    if (std::ranges::any_of(done, [&](const Mesh* earlier) { return *earlier == mesh; })) continue;
    done.push_back(&mesh);
    std::vector<at::Tensor> parameters;
    std::vector<SpreadTensor> updates;
    for (std::size_t index = 0; index < shards.size(); ++index) {
      const SteppedShard& shard = shards[index];
      if (shard.spec.mesh() != mesh) continue;
      const at::Tensor& average = momenta[index].lerp_(shard.gradient, 1 - options.momentum());
      const at::Tensor direction = options.nesterov() ? shard.gradient.lerp(average, options.momentum()) : average;
      parameters.push_back(shard.parameter);
      updates.push_back(
          {direction.to(c10::kBFloat16, false, /*copy=*/true, c10::MemoryFormat::Contiguous), shard.spec});
    }
    transform_whole_tensors(updates, first.device, [&](std::size_t /*index*/, const at::Tensor& whole) {
      return orthogonalize(whole, options);
    });
    for (std::size_t index = 0; index < updates.size(); ++index) {
      const double rate = options.lr() * rate_factor(options.adjust_lr_fn(), updates[index].spec.shape());
      parameters[index].mul_(1 - options.lr() * options.weight_decay()).add_(updates[index].local, -rate);
    }
  }
}

}  // namespace shoal::fsdp
