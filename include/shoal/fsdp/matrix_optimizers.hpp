#pragma once

#include <ATen/core/Tensor.h>
#include <torch/arg.h>
#include <torch/optim/optimizer.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "shoal/fsdp/sharded_model.hpp"

// Optimizers that need more of a matrix than one element at a time, so that they cannot step a shard on its own. They
// have the options, the state and the results of torch.optim's in one process, in any layout, and their checkpoints
// pass between C++ and Python.
//
// They take the model, to learn where each of its shards lies, and some or all of its parameters(). That needs
// `use_orig_params`. Their step is a collective. Save their state with shoal::save; torch::save throws.
namespace shoal {

class MatrixOptimizer : public torch::optim::Optimizer {
 public:
  /// A group's own options replace all of the defaults. Call this one and not the base's, which in newer versions of
  /// LibTorch drops options of types that it does not know.
  void add_param_group(const torch::optim::OptimizerParamGroup& group);
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 protected:
  MatrixOptimizer(const ShardedModel& model, const std::vector<torch::optim::OptimizerParamGroup>& groups,
                  std::unique_ptr<torch::optim::OptimizerOptions> defaults);

  ShardedModel model_;
};

struct MuonOptions : torch::optim::OptimizerCloneableOptions<MuonOptions> {
  MuonOptions(double lr = 1e-3) : lr_(lr) {}  // NOLINT(google-explicit-constructor): as LibTorch's options
  double get_lr() const override { return lr(); }
  void set_lr(double rate) override { lr(rate); }

  using Coefficients = std::tuple<double, double, double>;
  TORCH_ARG(double, lr);
  TORCH_ARG(double, weight_decay) = 0.1;
  TORCH_ARG(double, momentum) = 0.95;
  TORCH_ARG(bool, nesterov) = true;
  /// Of the odd quintic polynomial that the Newton-Schulz iteration applies to the singular values.
  TORCH_ARG(Coefficients, ns_coefficients) = {3.4445, -4.7750, 2.0315};
  TORCH_ARG(double, eps) = 1e-7;
  TORCH_ARG(std::int64_t, ns_steps) = 5;
  /// How a matrix's shape scales the rate: "original", the default, "match_rms_adamw" or "spectral_unclamped".
  TORCH_ARG(std::optional<std::string>, adjust_lr_fn);
};

struct MuonParamState : torch::optim::OptimizerCloneableParamState<MuonParamState> {
  /// Cut like the shard.
  TORCH_ARG(at::Tensor, momentum_buffer);
};

/// Steps along the orthogonalised momentum. It takes only matrices. Each is brought whole to one rank of its mesh, and
/// the ranks take equal turns.
class Muon : public MatrixOptimizer {
 public:
  Muon(const ShardedModel& model, const std::vector<at::Tensor>& parameters, const MuonOptions& defaults = {})
      : Muon(model, {torch::optim::OptimizerParamGroup(parameters)}, defaults) {}
  Muon(const ShardedModel& model, const std::vector<torch::optim::OptimizerParamGroup>& groups,
       const MuonOptions& defaults = {});

  at::Tensor step(LossClosure closure = nullptr) override;
};

struct AdafactorOptions : torch::optim::OptimizerCloneableOptions<AdafactorOptions> {
  AdafactorOptions(double lr = 1e-2) : lr_(lr) {}  // NOLINT(google-explicit-constructor): as LibTorch's options
  double get_lr() const override { return lr(); }
  void set_lr(double rate) override { lr(rate); }

  using Epsilons = std::tuple<std::optional<double>, double>;
  /// The most that a step may be, relative to its parameter's root mean square.
  TORCH_ARG(double, lr);
  TORCH_ARG(double, beta2_decay) = -0.8;
  /// The least that a gradient's root mean square counts as, by default the dtype's epsilon, and a parameter's.
  TORCH_ARG(Epsilons, eps) = {std::nullopt, 1e-3};
  /// Updates are clipped to this root mean square.
  TORCH_ARG(double, d) = 1.0;
  TORCH_ARG(double, weight_decay) = 0.0;
  TORCH_ARG(bool, maximize) = false;
};

struct AdafactorParamState : torch::optim::OptimizerCloneableParamState<AdafactorParamState> {
  TORCH_ARG(std::int64_t, step) = 0;
  /// For a parameter of two or more dimensions. They are small, so every rank keeps them whole.
  TORCH_ARG(at::Tensor, row_var);
  TORCH_ARG(at::Tensor, col_var);
  /// For any other. It is cut like the shard.
  TORCH_ARG(at::Tensor, variance);
};

/// Keeps a matrix's second moments as one row and one column. A step takes two small all-reduces for each axis that
/// cuts parameters.
class Adafactor : public MatrixOptimizer {
 public:
  Adafactor(const ShardedModel& model, const std::vector<at::Tensor>& parameters, const AdafactorOptions& defaults = {})
      : Adafactor(model, {torch::optim::OptimizerParamGroup(parameters)}, defaults) {}
  Adafactor(const ShardedModel& model, const std::vector<torch::optim::OptimizerParamGroup>& groups,
            const AdafactorOptions& defaults = {});

  at::Tensor step(LossClosure closure = nullptr) override;
};

}  // namespace shoal
