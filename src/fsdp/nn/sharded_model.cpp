#include "shoal/fsdp/sharded_model.hpp"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <unordered_map>
#include <utility>

#include "fsdp/model/model.hpp"
#include "fsdp/model/summons.hpp"
#include "fsdp/nn/clipping.hpp"
#include "fsdp/nn/model_shards.hpp"
#include "fsdp/nn/module_tree.hpp"
#include "fsdp/nn/module_units.hpp"
#include "fsdp/nn/partial_step.hpp"
#include "fsdp/runtime/storages.hpp"

namespace shoal {
namespace {

at::Tensor cast_if_floating(const at::Tensor& tensor, const std::optional<c10::ScalarType>& dtype) {
  return dtype && tensor.defined() && tensor.is_floating_point() ? tensor.to(*dtype) : tensor;
}

fsdp::Unit::List units_of(const std::vector<fsdp::ModuleUnit>& made) {
  fsdp::Unit::List units(made.size());
  std::ranges::transform(made, units.begin(), &fsdp::ModuleUnit::unit);
  return units;
}

ShardOptions over_one_axis(ShardOptions options) {
  if (!options.shard_axes.empty() || !options.replicate_axes.empty()) {
    throw std::invalid_argument(
        "shard_axes and replicate_axes name the axes of a Mesh, but the model was given a Group.");
  }
  options.shard_axes = {"data"};
  options.make_group = nullptr;
  return options;
}

}  // namespace

struct ShardedModel::State {
  State(std::shared_ptr<torch::nn::Module> root_module, Mesh ranks, const ShardOptions& options)
      : module(std::move(root_module)),
        mesh(std::move(ranks)),
        tree(*module, options),
        made(fsdp::make_units(tree, mesh, options)),
        units(units_of(made)),
        model(units.front(), fsdp::Calls::RootOnly),
        shards(fsdp::list_shards(tree, made, mesh)) {
    model.start();
    for (const fsdp::ModelShard& each : shards) by_tensor[each.shard.parameter.unsafeGetTensorImpl()] = &each;
  }

  const fsdp::ModelShard& shard(const at::Tensor& parameter) const {
    const auto found = by_tensor.find(parameter.unsafeGetTensorImpl());
    if (found != by_tensor.end()) return *found->second;
    throw std::invalid_argument(
        "A tensor is not among the sharded model's parameters(). Those of its module are others.");
  }

  const std::shared_ptr<fsdp::Unit>& unit(const std::string& name) const {
    const auto found = std::ranges::find(units, name, &fsdp::Unit::name);
    if (found == units.end()) throw std::invalid_argument("The model has no unit named '" + name + "'.");
    return *found;
  }

  fsdp::Unit::List find_units(const std::vector<std::string>& names) const {
    fsdp::Unit::List found;
    found.reserve(names.size());
    for (const std::string& name : names) found.push_back(unit(name));
    return found;
  }

  std::shared_ptr<torch::nn::Module> module;
  Mesh mesh;
  fsdp::ModuleTree tree;
  std::vector<fsdp::ModuleUnit> made;
  fsdp::Unit::List units;
  fsdp::Model model;
  std::vector<fsdp::ModelShard> shards;
  std::unordered_map<const c10::TensorImpl*, const fsdp::ModelShard*> by_tensor;
  std::function<void()> before_forward;
};

ShardedModel::ShardedModel(std::shared_ptr<torch::nn::Module> module, const Group& world, const ShardOptions& options)
    : ShardedModel(std::move(module), Mesh(world, {{"data", -1}}, options.make_group), over_one_axis(options)) {}

ShardedModel::ShardedModel(std::shared_ptr<torch::nn::Module> module, const Mesh& mesh, const ShardOptions& options) {
  if (!module) throw std::invalid_argument("There is no module to shard.");
  if (options.make_group) throw std::invalid_argument("A model on a Mesh takes no make_group. Give it to the Mesh.");
  state_ = std::make_shared<State>(std::move(module), mesh, options);
}

std::vector<at::Tensor> ShardedModel::parameters() const { return named_parameters().values(); }

torch::OrderedDict<std::string, at::Tensor> ShardedModel::named_parameters() const {
  torch::OrderedDict<std::string, at::Tensor> parameters("Parameter");
  for (const fsdp::ModelShard& each : state_->shards) parameters.insert(each.name, each.shard.parameter);
  return parameters;
}

std::vector<Shard> ShardedModel::shards() const {
  std::vector<Shard> all(state_->shards.size());
  std::ranges::transform(state_->shards, all.begin(), &fsdp::ModelShard::shard);
  return all;
}

const Shard& ShardedModel::shard_of(const at::Tensor& parameter) const { return state_->shard(parameter).shard; }

const TensorSpec& ShardedModel::spec(const at::Tensor& parameter) const { return state_->shard(parameter).spec; }

const Mesh& ShardedModel::mesh() const { return state_->mesh; }

torch::nn::Module& ShardedModel::module() const { return *state_->module; }

const Group& ShardedModel::world() const { return state_->mesh.world(); }

c10::Device ShardedModel::device() const { return state_->units.front()->options().device.value(); }

void ShardedModel::zero_grad(bool set_to_none) const {
  const c10::NoGradGuard no_grad;
  for (const auto& unit : state_->units) {
    std::vector<std::size_t> parameters(unit->parameter_count());
    std::iota(parameters.begin(), parameters.end(), 0);
    unit->zero_unsynced_gradients(parameters, /*set_to_none=*/true);
  }
  for (const fsdp::ModelShard& each : state_->shards) {
    at::Tensor& gradient = each.shard.parameter.mutable_grad();
    if (set_to_none) gradient.reset();
    if (gradient.defined()) gradient.zero_();
  }
}

at::Tensor ShardedModel::clip_grad_norm(double max_norm, double norm_type) const {
  return fsdp::clip_gradients(state_->shards, mesh(), device(), max_norm, norm_type);
}

void ShardedModel::backward_and_step(const at::Tensor& loss, torch::optim::Optimizer& optimizer) const {
  fsdp::check_steps_in_parts(optimizer);
  {
    state_->model.set_stepper([&](const std::vector<at::Tensor>& shards) { fsdp::step_part(optimizer, shards); });
    const auto stop = c10::make_scope_exit([&] { state_->model.set_stepper(nullptr); });
    loss.backward();
  }
  optimizer.step();
  optimizer.zero_grad();
}

void ShardedModel::set_requires_gradient_sync(bool sync) const {
  for (const auto& unit : state_->units) unit->set_requires_gradient_sync(sync);
}

void ShardedModel::unshard() const {
  for (const auto& unit : state_->units) unit->unshard();
}

void ShardedModel::reshard() const {
  for (const auto& unit : state_->units) unit->reshard();
}

void ShardedModel::with_full_parameters(const std::function<void()>& body, bool write_back) const {
  fsdp::Summons summons(state_->units, write_back ? fsdp::Summoning::Write : fsdp::Summoning::Read);
  // The module's own parameters point at the copies.
  fsdp::Summons::Copies whole = summons.copies();
  try {
    for (std::size_t unit = 0; unit < whole.size(); ++unit) {
      for (std::size_t index = 0; index < whole[unit].size(); ++index) {
        const at::Tensor& own = state_->units[unit]->whole(index);
        fsdp::repoint(own, std::exchange(whole[unit][index], own));
      }
    }
    body();
  } catch (...) {
    summons.end({});
    throw;
  }
  summons.end(whole);
}

std::vector<std::string> ShardedModel::unit_names() const {
  std::vector<std::string> names(state_->units.size());
  std::ranges::transform(state_->units, names.begin(), &fsdp::Unit::name);
  return names;
}

UnitControls& ShardedModel::controls(const std::string& unit) const { return state_->unit(unit)->controls(); }

void ShardedModel::set_forward_prefetch(const std::string& unit, const std::vector<std::string>& next) const {
  state_->unit(unit)->set_prefetch(fsdp::Direction::Forward, state_->find_units(next));
}

void ShardedModel::set_backward_prefetch(const std::string& unit, const std::vector<std::string>& next) const {
  state_->unit(unit)->set_prefetch(fsdp::Direction::Backward, state_->find_units(next));
}

bool ShardedModel::shares_weights() const { return std::ranges::any_of(state_->units, &fsdp::Unit::shared_groups); }

Counters ShardedModel::counters() const { return state_->model.counters(); }

TimeSummary ShardedModel::time_summary() const { return state_->model.time_summary(); }

void ShardedModel::set_before_forward(std::function<void()> action) const {
  state_->before_forward = std::move(action);
}

bool ShardedModel::has_unsynced_gradients() const {
  return std::ranges::any_of(state_->units, &fsdp::Unit::has_unsynced_gradients);
}

fsdp::Model& ShardedModel::engine() const { return state_->model; }

std::vector<at::Tensor> ShardedModel::trained_outside_units() const {
  std::vector<at::Tensor> found;
  for (const fsdp::ModelShard& each : state_->shards) {
    if (each.is_ignored && each.shard.parameter.requires_grad()) found.push_back(each.shard.parameter);
  }
  return found;
}

void ShardedModel::run_pass(const std::function<void()>& body) const {
  // It may replace itself.
  if (const std::function<void()> action = state_->before_forward) action();
  fsdp::Unit& unit = *state_->units.front();
  state_->model.enter(unit);
  try {
    body();
  } catch (...) {
    state_->model.leave(unit, /*failed=*/true);
    throw;
  }
  state_->model.leave(unit);
}

at::Tensor ShardedModel::cast_input(const at::Tensor& tensor) const {
  const MixedPrecision& precision = state_->units.front()->options().mixed_precision;
  return precision.cast_forward_inputs ? cast_if_floating(tensor, precision.param_dtype) : tensor;
}

at::Tensor ShardedModel::cast_output(const at::Tensor& tensor) const {
  const at::Tensor cast = cast_if_floating(tensor, state_->units.front()->options().mixed_precision.output_dtype);
  // A view of a weight would lose its data as the pass ends.
  return state_->model.is_weight(cast) ? cast.clone() : cast;
}

}  // namespace shoal
