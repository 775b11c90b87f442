#include "checkpoint/nn/optimizers.hpp"

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <unordered_map>
#include <utility>
#include <variant>

#include "checkpoint/format/fail.hpp"
#include "checkpoint/nn/values.hpp"
#include "shoal/fsdp/matrix_optimizers.hpp"

namespace shoal::checkpoint {
namespace {

namespace optim = torch::optim;

/// Members of an object of settings or state, by name. A tensor is cut like its parameter, unless it is a factor.
using Fields =
    std::map<std::string,
             std::variant<double*, bool*, std::int64_t*, std::tuple<double, double>*, MuonOptions::Coefficients*,
                          AdafactorOptions::Epsilons*, std::optional<std::string>*, at::Tensor*>>;

/// Adafactor's, of which every rank has all.
bool is_factor(const std::string& name) { return name == "row_var" || name == "col_var"; }

template <typename Options>
Fields adam_fields(Options& o) {
  return {{"lr", &o.lr()},
          {"betas", &o.betas()},
          {"eps", &o.eps()},
          {"weight_decay", &o.weight_decay()},
          {"amsgrad", &o.amsgrad()}};
}

Fields fields(optim::AdamOptions& o) { return adam_fields(o); }
Fields fields(optim::AdamWOptions& o) { return adam_fields(o); }

Fields fields(optim::SGDOptions& o) {
  return {{"lr", &o.lr()},
          {"momentum", &o.momentum()},
          {"dampening", &o.dampening()},
          {"weight_decay", &o.weight_decay()},
          {"nesterov", &o.nesterov()}};
}

Fields fields(optim::RMSpropOptions& o) {
  return {{"lr", &o.lr()},
          {"alpha", &o.alpha()},
          {"eps", &o.eps()},
          {"weight_decay", &o.weight_decay()},
          {"momentum", &o.momentum()},
          {"centered", &o.centered()}};
}

Fields fields(optim::AdagradOptions& o) {
  return {{"lr", &o.lr()},
          {"lr_decay", &o.lr_decay()},
          {"weight_decay", &o.weight_decay()},
          {"initial_accumulator_value", &o.initial_accumulator_value()},
          {"eps", &o.eps()}};
}

Fields fields(MuonOptions& o) {
  return {{"lr", &o.lr()},
          {"weight_decay", &o.weight_decay()},
          {"momentum", &o.momentum()},
          {"nesterov", &o.nesterov()},
          {"ns_coefficients", &o.ns_coefficients()},
          {"eps", &o.eps()},
          {"ns_steps", &o.ns_steps()},
          {"adjust_lr_fn", &o.adjust_lr_fn()}};
}

Fields fields(AdafactorOptions& o) {
  return {{"lr", &o.lr()}, {"beta2_decay", &o.beta2_decay()},   {"eps", &o.eps()},
          {"d", &o.d()},   {"weight_decay", &o.weight_decay()}, {"maximize", &o.maximize()}};
}

template <typename State>
Fields adam_state_fields(State& s) {
  return {{"step", &s.step()},
          {"exp_avg", &s.exp_avg()},
          {"exp_avg_sq", &s.exp_avg_sq()},
          {"max_exp_avg_sq", &s.max_exp_avg_sq()}};
}

Fields fields(optim::AdamParamState& s) { return adam_state_fields(s); }
Fields fields(optim::AdamWParamState& s) { return adam_state_fields(s); }
Fields fields(optim::SGDParamState& s) { return {{"momentum_buffer", &s.momentum_buffer()}}; }
Fields fields(optim::AdagradParamState& s) { return {{"step", &s.step()}, {"sum", &s.sum()}}; }

Fields fields(MuonParamState& s) { return {{"momentum_buffer", &s.momentum_buffer()}}; }

Fields fields(AdafactorParamState& s) {
  return {{"step", &s.step()}, {"row_var", &s.row_var()}, {"col_var", &s.col_var()}, {"variance", &s.variance()}};
}

Fields fields(optim::RMSpropParamState& s) {
  return {{"step", &s.step()},
          {"square_avg", &s.square_avg()},
          {"momentum_buffer", &s.momentum_buffer()},
          {"grad_avg", &s.grad_avg()}};
}

/// An optimizer's class, without its type.
struct OptimizerClass {
  const char* name;
  bool (*includes)(optim::Optimizer&);
  Fields (*settings)(optim::OptimizerOptions&);
  Fields (*state)(optim::OptimizerParamState&);
  std::unique_ptr<optim::OptimizerParamState> (*make_state)();
};

template <typename Class, typename Options, typename State>
OptimizerClass optimizer_class(const char* name) {
  return {name, [](optim::Optimizer& optimizer) { return dynamic_cast<Class*>(&optimizer) != nullptr; },
          [](optim::OptimizerOptions& options) { return fields(dynamic_cast<Options&>(options)); },
          [](optim::OptimizerParamState& state) { return fields(dynamic_cast<State&>(state)); },
          []() -> std::unique_ptr<optim::OptimizerParamState> { return std::make_unique<State>(); }};
}

OptimizerClass class_of(optim::Optimizer& optimizer) {
  for (const OptimizerClass& known :
       {optimizer_class<optim::AdamW, optim::AdamWOptions, optim::AdamWParamState>("AdamW"),
        optimizer_class<optim::Adam, optim::AdamOptions, optim::AdamParamState>("Adam"),
        optimizer_class<optim::SGD, optim::SGDOptions, optim::SGDParamState>("SGD"),
        optimizer_class<optim::RMSprop, optim::RMSpropOptions, optim::RMSpropParamState>("RMSprop"),
        optimizer_class<optim::Adagrad, optim::AdagradOptions, optim::AdagradParamState>("Adagrad"),
        optimizer_class<Muon, MuonOptions, MuonParamState>("Muon"),
        optimizer_class<Adafactor, AdafactorOptions, AdafactorParamState>("Adafactor")}) {
    if (known.includes(optimizer)) return known;
  }
  fail(Kind::Unfit,
       "from C++, a checkpoint holds only the optimizers SGD, Adam, AdamW, RMSprop, Adagrad, Muon and Adafactor");
}

ParameterState read_fields(const Fields& fields, std::vector<at::Tensor>& tensors) {
  ParameterState state;
  Json values = Json::object();
  for (const auto& [name, field] : fields) {
    auto* const* tensor = std::get_if<at::Tensor*>(&field);
    if (tensor != nullptr && !(*tensor)->defined()) continue;
    if (tensor != nullptr && !is_factor(name)) {
      state.elementwise[name] = **tensor;
    } else {
      values[name] = encode_value(std::visit([](auto* value) { return c10::IValue(*value); }, field), tensors);
    }
  }
  state.values = values.dump();
  return state;
}

/// Python is loose about these: a step is a float tensor, and a weight decay of 0 an integer.
double to_number(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor().item<double>() : value.toScalar().toDouble();
}

template <typename T>
void assign_value(T& target, const c10::IValue& value) {
  if constexpr (std::is_arithmetic_v<T>) {
    target = static_cast<T>(to_number(value));
  } else if constexpr (std::is_same_v<T, std::string>) {
    target = value.toStringRef();
  } else if constexpr (std::is_same_v<T, at::Tensor>) {
    if (value.isTensor()) target = value.toTensor();
  } else if constexpr (requires { target.reset(); }) {
    value.isNone() ? target.reset() : assign_value(target.emplace(), value);
  } else {
    const auto elements = value.isTuple() ? value.toTupleRef().elements().vec() : value.toListRef().vec();
    std::size_t next = 0;
    std::apply([&](auto&... each) { (assign_value(each, elements.at(next++)), ...); }, target);
  }
}

void write_fields(const Fields& fields, const ParameterState& from, const std::vector<at::Tensor>& tensors) {
  const Json values = parse_json(from.values);
  for (const auto& [name, field] : fields) {
    if (const auto tensor = from.elementwise.find(name); tensor != from.elementwise.end()) {
      *std::get<at::Tensor*>(field) = tensor->second;
    }
    if (!values.contains(name)) continue;
    const c10::IValue value = decode_value(values[name], tensors);
    std::visit([&](auto* target) { assign_value(*target, value); }, field);
  }
}

void refuse_python_only(const std::string& kind, const Json& settings) {
  if (kind == "Adafactor") {
    if (settings.contains("beta2_decay")) return;
    fail(Kind::Unfit, "the optimizer was saved from another Adafactor than torch's, such as that of transformers");
  }
  for (const std::string name : {"maximize", "decoupled_weight_decay"}) {
    if (settings.contains(name) && settings[name] == true && (name == "maximize" || kind != "AdamW")) {
      fail(Kind::Unfit, "the optimizer was saved with ", name, "=True, which LibTorch's ", kind, " does not have");
    }
  }
}

}  // namespace

std::map<std::string, std::string> settings_as_text(optim::Optimizer& optimizer, std::size_t group) {
  std::map<std::string, std::string> texts;
  for (const auto& [name, field] : class_of(optimizer).settings(optimizer.param_groups().at(group).options())) {
    texts[name] = c10::str(std::visit([](auto* value) { return c10::IValue(*value); }, field));
  }
  return texts;
}

OptimizerState describe_optimizer(optim::Optimizer& optimizer, const std::vector<LocalTensor>& model) {
  const OptimizerClass type = class_of(optimizer);
  std::unordered_map<void*, std::size_t> indices;
  for (std::size_t index = 0; index < model.size(); ++index) indices[model[index].tensor.unsafeGetTensorImpl()] = index;

  OptimizerState described{.kind = type.name};
  for (optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    described.groups.push_back({.settings = read_fields(type.settings(group.options()), described.tensors).values});
    for (const at::Tensor& parameter : group.params()) {
      const auto index = indices.find(parameter.unsafeGetTensorImpl());
      if (index == indices.end()) {
        fail(Kind::Unfit, "the optimizer steps a tensor of the shape ", parameter.sizes(),
             " that is not among the sharded model's parameters()");
      }
      described.groups.back().parameters.push_back(index->second);
      if (const auto state = optimizer.state().find(index->first); state != optimizer.state().end()) {
        described.states[index->second] = read_fields(type.state(*state->second), described.tensors);
      }
    }
  }
  return described;
}

std::function<void()> prepare_optimizer(optim::Optimizer& optimizer, const OptimizerState& loaded,
                                        const std::vector<LocalTensor>& model, const ShardedModel& sharded) {
  struct Prepared {
    /// A process that did not shard its model saves a factor that has the shape of its matrix as it does Adam's state.
    std::vector<std::pair<at::Tensor*, const TensorSpec*>> cut_factors;
    std::vector<std::unique_ptr<optim::OptimizerOptions>> settings;
    std::remove_reference_t<decltype(optimizer.state())> states;
  };
  const OptimizerClass type = class_of(optimizer);
  const auto prepared = std::make_shared<Prepared>();
  for (std::size_t number = 0; number < loaded.groups.size(); ++number) {
    const std::string& settings = loaded.groups[number].settings;
    refuse_python_only(loaded.kind, parse_json(settings));
    auto& options = prepared->settings.emplace_back(optimizer.param_groups().at(number).options().clone());
    write_fields(type.settings(*options), {.values = settings}, loaded.tensors);
  }
  for (const auto& [index, state] : loaded.states) {
    auto made = type.make_state();
    const Fields members = type.state(*made);
    write_fields(members, state, loaded.tensors);
    // Python's SGD without momentum may leave an empty state, which LibTorch's would try to use.
    if (state.elementwise.empty() && !members.contains("row_var")) continue;
    const at::Tensor& parameter = model.at(index).tensor;
    for (const auto& [name, cut] : state.elementwise) {
      if (is_factor(name))
        prepared->cut_factors.emplace_back(std::get<at::Tensor*>(members.at(name)), &sharded.spec(parameter));
    }
    prepared->states[parameter.unsafeGetTensorImpl()] = std::move(made);
  }
  return [&optimizer, type, prepared, device = sharded.device()] {
    for (const auto& [factor, spec] : prepared->cut_factors) *factor = spec->full_tensor(factor->to(device));
    // Field by field, because callers may hold references to a group's options.
    for (std::size_t number = 0; number < prepared->settings.size(); ++number) {
      const Fields from = type.settings(*prepared->settings[number]);
      for (const auto& field : type.settings(optimizer.param_groups()[number].options())) {
        std::visit([&]<typename T>(T* target) { *target = *std::get<T*>(from.at(field.first)); }, field.second);
      }
    }
    optimizer.state() = std::move(prepared->states);
  };
}

}  // namespace shoal::checkpoint
