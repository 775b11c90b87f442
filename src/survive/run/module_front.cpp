#include "survive/run/module_front.hpp"

#include <c10/core/GradMode.h>

#include <sstream>
#include <unordered_map>
#include <vector>

#include "checkpoint/nn/job.hpp"
#include "survive/run/positions.hpp"

namespace shoal::survival {
namespace {

using checkpoint::decode_extra;
using checkpoint::encode_extra;
using checkpoint::kExtraName;

/// LibTorch's schedulers have no state dict. Their count, and the optimizer's rates, are all that the stock ones keep.
struct SchedulerCount : torch::optim::LRScheduler {
  static unsigned& of(torch::optim::LRScheduler& scheduler) { return scheduler.*(&SchedulerCount::step_count_); }
};

std::optional<std::int64_t> number_in(const Extra& values, const char* key) {
  const auto found = values.find(key);
  return found != values.end() && found->second.isInt() ? std::optional(found->second.toInt()) : std::nullopt;
}

/// A program may change the tensors that it is given.
Extra copy_of(const checkpoint::Documents& documents, const std::string& name) {
  if (!documents.contains(name)) return {};
  checkpoint::Document document = documents.at(name);
  for (at::Tensor& tensor : document.tensors) tensor = tensor.clone();
  return decode_extra(document);
}

std::string group_key(std::size_t optimizer, std::size_t group) { return c10::str("group ", optimizer, ' ', group); }

}  // namespace

ModuleFront::ModuleFront(ShardedModel model, Optimizers optimizers, torch::optim::LRScheduler* scheduler,
                         std::map<std::string, Stateful> objects)
    : model_(std::move(model)),
      optimizers_(std::move(optimizers)),
      scheduler_(scheduler),
      objects_(std::move(objects)) {
  TORCH_CHECK_VALUE(!optimizers_.all().empty(), "shoal::protect needs an optimizer.");
  for (const auto& [name, object] : objects_) {
    TORCH_CHECK_VALUE(
        !name.empty() && name.find('/') == std::string::npos && object.state_dict && object.load_state_dict,
        "An object in `state` needs a name with no slash, and both its functions, unlike '", name, "'.");
  }
  own_documents();  // What cannot be kept is refused now.
  first_values_ = groups();
}

Extra ModuleFront::groups() const {
  std::unordered_map<const c10::TensorImpl*, std::string> names;
  for (const auto& parameter : model_.named_parameters()) names[parameter->unsafeGetTensorImpl()] = parameter.key();
  Extra found;
  for (std::size_t number = 0; number < optimizers_.all().size(); ++number) {
    const auto& groups = optimizers_.all()[number]->param_groups();
    for (std::size_t group = 0; group < groups.size(); ++group) {
      std::string members;
      for (const at::Tensor& parameter : groups[group].params())
        members += names[parameter.unsafeGetTensorImpl()] + '\n';
      found[group_key(number, group)] = members;
    }
  }
  return found;
}

std::string ModuleFront::modes() const {
  std::string modes = model_.module().is_training() ? "1" : "0";
  for (const auto& module : model_.module().modules(/*include_self=*/false)) modes += module->is_training() ? '1' : '0';
  return modes;
}

Extra ModuleFront::own_values() const {
  Extra values = groups();
  // The others are left as the program builds them anew, since a flat shard's name depends on the layout.
  std::erase_if(values, [&](const auto& entry) {
    return first_values_.contains(entry.first) && first_values_.at(entry.first) == entry.second;
  });
  if (scheduler_ != nullptr) values["count"] = std::int64_t{SchedulerCount::of(*scheduler_)};
  std::string flags;
  for (const Shard& shard : model_.shards()) flags += shard.parameter.requires_grad() ? '1' : '0';
  values["requires_grad"] = flags;
  values["training"] = modes_;
  std::vector<double> rates;
  for (const torch::optim::Optimizer* optimizer : optimizers_.all()) {
    for (const auto& group : optimizer->param_groups()) rates.push_back(group.options().get_lr());
  }
  values["rates"] = rates;
  return values;
}

bool ModuleFront::restore_groups(const Extra& values) const {
  const auto parameters = model_.named_parameters();
  bool has_changed = false;
  for (std::size_t number = 0; number < optimizers_.all().size(); ++number) {
    torch::optim::Optimizer& optimizer = *optimizers_.all()[number];
    for (std::size_t group = 0; group < optimizer.param_groups().size() || values.contains(group_key(number, group));
         ++group) {
      if (!values.contains(group_key(number, group))) continue;
      std::vector<at::Tensor> members;
      std::istringstream names(values.at(group_key(number, group)).toStringRef());
      for (std::string name; std::getline(names, name);) members.push_back(parameters[name]);
      if (group == optimizer.param_groups().size()) optimizer.add_param_group(members);
      optimizer.param_groups()[group].params() = members;
      has_changed = true;
    }
  }
  return has_changed;
}

checkpoint::JobState ModuleFront::describe_for_save(bool trainable_only, bool is_after_turn) {
  if (is_after_turn) modes_ = modes();
  checkpoint::JobState state = checkpoint::describe_job(model_, optimizers_);
  state.documents = own_documents();
  state.documents[kRunName] = encode_extra(own_values());
  if (trainable_only) checkpoint::leave_out_frozen(state, {});
  return state;
}

checkpoint::LoadSteps ModuleFront::steps_to_load() {
  loaded_ = {{kExtraName, {}}, {kRunName, {}}};
  for (const auto& [name, object] : objects_) loaded_[kStatePrefix + name];
  checkpoint::LoadSteps steps = checkpoint::steps_to_load(model_, optimizers_, loaded_);
  steps.regroup = [this](const checkpoint::Documents& documents) {
    return restore_groups(copy_of(documents, kRunName));
  };
  steps.accept = [this, accept = std::move(steps.accept)](const checkpoint::Loaded& loaded) {
    TORCH_CHECK_VALUE(scheduler_ == nullptr || number_in(copy_of(loaded.documents, kRunName), "count"),
                      "The state that was restored has no scheduler of LibTorch's, but protect was given one.");
    for (const auto& [name, object] : objects_) check_restorable(loaded, name, /*may_differ=*/false);
    accept(loaded);
  };
  steps.install = [this, install = std::move(steps.install)] {
    install();
    reinstall(/*with_objects=*/true);
  };
  return steps;
}

void ModuleFront::reinstall(bool with_objects) {
  extra = copy_of(loaded_, kExtraName);
  const Extra values = copy_of(loaded_, kRunName);
  if (scheduler_ != nullptr) SchedulerCount::of(*scheduler_) = static_cast<unsigned>(values.at("count").toInt());
  for (const auto& [name, object] : with_objects ? objects_ : decltype(objects_)()) {
    if (digest_of(encode_extra(object.state_dict())) != digest_of(loaded_.at(kStatePrefix + name)))
      object.load_state_dict(copy_of(loaded_, kStatePrefix + name));
  }
  // A checkpoint from Python, or from shoal::save, has none of these.
  if (!values.contains("rates")) return;
  const auto rates = values.at("rates").toListRef();
  std::size_t next = 0;
  for (torch::optim::Optimizer* optimizer : optimizers_.all()) {
    for (auto& group : optimizer->param_groups()) {
      if (next < rates.size()) group.options().set_lr(rates[next++].toDouble());
    }
  }
  const std::string& trained = values.at("requires_grad").toStringRef();
  const std::vector<Shard> shards = model_.shards();
  for (std::size_t index = 0; trained.size() == shards.size() && index < shards.size(); ++index)
    shards[index].parameter.set_requires_grad(trained[index] == '1');
  const std::string& modes = modes_ = values.at("training").toStringRef();
  const auto modules = model_.module().modules(/*include_self=*/false);
  if (modes.size() != modules.size() + 1) return;
  // A module comes before its children, whose mode it sets too.
  model_.module().train(modes[0] == '1');
  for (std::size_t index = 0; index < modules.size(); ++index) modules[index]->train(modes[index + 1] == '1');
}

Settings ModuleFront::settings() {
  Settings found = checkpoint::describe_settings(optimizers_);
  if (scheduler_ != nullptr) std::erase_if(found, [](const auto& entry) { return entry.first.starts_with("lr of"); });
  return found;
}

std::optional<std::int64_t> ModuleFront::step_in_extra() { return number_in(extra, "step"); }

Gradients ModuleFront::gradients() {
  Gradients found;
  for (const Shard& shard : model_.shards()) {
    if (shard.parameter.grad().defined()) found[shard.slices.at(0).names.at(0)] = shard.parameter.grad();
  }
  return found;
}

void ModuleFront::set_gradients(const Gradients& gradients) {
  for (const Shard& shard : model_.shards()) {
    const auto found = gradients.find(shard.slices.at(0).names.at(0));
    shard.parameter.mutable_grad() = found == gradients.end() ? at::Tensor() : found->second;
  }
}

checkpoint::Documents ModuleFront::positions(bool all) {
  if (!all) return {};
  checkpoint::Documents documents = own_documents();
  for (const auto& buffer : model_.module().named_buffers()) {
    if (buffer->defined()) documents[kBufferPrefix + buffer.key()] = {"{}", {buffer.value()}};
  }
  return documents;
}

checkpoint::Documents ModuleFront::own_documents() const {
  checkpoint::Documents documents{{kExtraName, encode_extra(extra)}};
  for (const auto& [name, object] : objects_) documents[kStatePrefix + name] = encode_extra(object.state_dict());
  return documents;
}

void ModuleFront::set_positions(const checkpoint::Documents& positions) {
  for (const auto& [name, object] : objects_) {
    if (positions.contains(kStatePrefix + name)) object.load_state_dict(copy_of(positions, kStatePrefix + name));
  }
  for (const auto& buffer : model_.module().named_buffers()) {
    const auto found = positions.find(kBufferPrefix + buffer.key());
    if (found != positions.end()) buffer->detach().copy_(found->second.tensors.at(0));
  }
}

void ModuleFront::step() {
  for (torch::optim::Optimizer* optimizer : optimizers_.all()) optimizer->step();
  if (scheduler_ != nullptr) scheduler_->step();
  for (torch::optim::Optimizer* optimizer : optimizers_.all()) optimizer->zero_grad();
  modes_ = modes();
  extra = next_extra;
}

// LibTorch's optimizers have no hooks, but all of them write parameters in place.
std::int64_t ModuleFront::count_steps() {
  std::int64_t versions = 0;
  for (const torch::optim::Optimizer* optimizer : optimizers_.all()) {
    for (const auto& group : optimizer->param_groups()) {
      for (const at::Tensor& parameter : group.params()) versions += parameter._version();
    }
  }
  return versions;
}

void ModuleFront::report_forwards(bool reports) {
  if (!reports) return model_.set_before_forward(nullptr);
  model_.set_before_forward(
      [action = before_forward, &module = model_.module(), was_training = modes_.starts_with('1')] {
        action(c10::GradMode::is_enabled() && (module.is_training() || !was_training));
      });
}

}  // namespace shoal::survival
