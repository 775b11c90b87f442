#include "shoal/fsdp/matrix_optimizers.hpp"

#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <utility>

#include "fsdp/optim/adafactor.hpp"
#include "fsdp/optim/muon.hpp"

namespace shoal {
namespace {

/// Groups may be added, and options changed, at any time, so a step checks them again.
template <typename Options>
void check_groups(const torch::optim::Optimizer& optimizer, const ShardedModel& model, const char* kind) {
  for (const auto& group : optimizer.param_groups()) {
    fsdp::check_options(dynamic_cast<const Options&>(group.options()));
    for (const at::Tensor& parameter : group.params()) {
      const Shard& shard = model.shard_of(parameter);
      const auto refuse = [&](const char* reason) {
        throw std::invalid_argument(
            c10::str(kind, " cannot step '", shard.slices.front().names.front(), "': ", reason));
      };
      const std::vector<std::int64_t>& shape = model.spec(parameter).shape();
      if (shard.slices.size() > 1 || shard.slices.front().shape != shape)
        refuse("it lies in a flat shard. Set use_orig_params.");
      if (parameter.is_complex()) refuse("it is complex.");
      if (std::is_same_v<Options, MuonOptions> && shape.size() != 2)
        refuse("it is no matrix. Give it another optimizer.");
    }
  }
}

at::Tensor loss_from(const torch::optim::Optimizer::LossClosure& closure) {
  const c10::AutoGradMode enable_grad(true);
  return closure ? closure() : at::Tensor();
}

std::vector<fsdp::SteppedShard> shards_with_gradients(const torch::optim::OptimizerParamGroup& group,
                                                      const ShardedModel& model) {
  std::vector<fsdp::SteppedShard> shards;
  for (const at::Tensor& parameter : group.params()) {
    const at::Tensor& gradient = parameter.grad();
    if (gradient.defined()) shards.push_back({model.spec(parameter), model.device(), parameter, gradient.to_dense()});
  }
  return shards;
}

template <typename State>
State& state_of(torch::optim::Optimizer& optimizer, const at::Tensor& parameter) {
  auto& slot = optimizer.state()[parameter.unsafeGetTensorImpl()];
  if (!slot) slot = std::make_unique<State>();
  return dynamic_cast<State&>(*slot);
}

[[noreturn]] void refuse_archive() {
  throw std::invalid_argument("This optimizer's state is spread over the ranks. Use shoal::save and shoal::load.");
}

}  // namespace

MatrixOptimizer::MatrixOptimizer(const ShardedModel& model,
                                 const std::vector<torch::optim::OptimizerParamGroup>& groups,
                                 std::unique_ptr<torch::optim::OptimizerOptions> defaults)
    : Optimizer(std::vector<torch::optim::OptimizerParamGroup>(), std::move(defaults)), model_(model) {
  for (const auto& group : groups) add_param_group(group);
}

void MatrixOptimizer::add_param_group(const torch::optim::OptimizerParamGroup& group) {
  Optimizer::add_param_group(torch::optim::OptimizerParamGroup(group.params()));
  if (group.has_options()) param_groups_.back().set_options(group.options().clone());
}

void MatrixOptimizer::save(torch::serialize::OutputArchive& /*archive*/) const { refuse_archive(); }

void MatrixOptimizer::load(torch::serialize::InputArchive& /*archive*/) { refuse_archive(); }

Muon::Muon(const ShardedModel& model, const std::vector<torch::optim::OptimizerParamGroup>& groups,
           const MuonOptions& defaults)
    : MatrixOptimizer(model, groups, std::make_unique<MuonOptions>(defaults)) {
  check_groups<MuonOptions>(*this, model_, "Muon");
}

at::Tensor Muon::step(LossClosure closure) {
  at::Tensor loss = loss_from(closure);
  check_groups<MuonOptions>(*this, model_, "Muon");
  const c10::NoGradGuard no_grad;
  for (const auto& group : param_groups_) {
    const std::vector<fsdp::SteppedShard> shards = shards_with_gradients(group, model_);
    std::vector<at::Tensor> momenta;
    for (const fsdp::SteppedShard& shard : shards) {
      at::Tensor& momentum = state_of<MuonParamState>(*this, shard.parameter).momentum_buffer();
      if (!momentum.defined()) momentum = at::zeros_like(shard.gradient);
      momenta.push_back(momentum);
    }
    fsdp::step_muon(shards, momenta, dynamic_cast<const MuonOptions&>(group.options()));
  }
  return loss;
}

Adafactor::Adafactor(const ShardedModel& model, const std::vector<torch::optim::OptimizerParamGroup>& groups,
                     const AdafactorOptions& defaults)
    : MatrixOptimizer(model, groups, std::make_unique<AdafactorOptions>(defaults)) {
  check_groups<AdafactorOptions>(*this, model_, "Adafactor");
}

at::Tensor Adafactor::step(LossClosure closure) {
  at::Tensor loss = loss_from(closure);
  check_groups<AdafactorOptions>(*this, model_, "Adafactor");
  const c10::NoGradGuard no_grad;
  for (const auto& group : param_groups_) {
    const std::vector<fsdp::SteppedShard> shards = shards_with_gradients(group, model_);
    std::vector<AdafactorParamState> states;
    for (const fsdp::SteppedShard& shard : shards) {
      auto& state = state_of<AdafactorParamState>(*this, shard.parameter);
      if (shard.parameter.dim() < 2 && !state.variance().defined()) state.variance(at::zeros_like(shard.gradient));
      states.push_back(state);
    }
    fsdp::step_adafactor(shards, states, dynamic_cast<const AdafactorOptions&>(group.options()));
    for (std::size_t index = 0; index < shards.size(); ++index) {
      state_of<AdafactorParamState>(*this, shards[index].parameter) = states[index];
    }
  }
  return loss;
}

}  // namespace shoal
