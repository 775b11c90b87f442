#include "checkpoint/nn/optimizers.hpp"

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <type_traits>
#include <unordered_map>
#include <utility>
#include <variant>

#include "checkpoint/format/fail.hpp"
#include "checkpoint/nn/values.hpp"

namespace shoal::checkpoint {
namespace {

namespace optim = torch::optim;

using Betas = std::tuple<double, double>;
/// Members of an object of settings or state, by name.
using Fields = std::map<std::string, std::variant<double*, bool*, std::int64_t*, Betas*, at::Tensor*>>;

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
        optimizer_class<optim::Adagrad, optim::AdagradOptions, optim::AdagradParamState>("Adagrad")}) {
    if (known.includes(optimizer)) return known;
  }
  fail(Kind::Unfit, "from C++, a checkpoint holds only the optimizers SGD, Adam, AdamW, RMSprop and Adagrad");
}

ParameterState read_fields(const Fields& fields, std::vector<at::Tensor>& tensors) {
  ParameterState state;
  Json values = Json::object();
  for (const auto& [name, field] : fields) {
    if (auto* const* tensor = std::get_if<at::Tensor*>(&field)) {
      if ((*tensor)->defined()) state.elementwise[name] = **tensor;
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

void write_fields(const Fields& fields, const ParameterState& from, const std::vector<at::Tensor>& tensors) {
  const Json values = parse_json(from.values);
  for (const auto& [name, field] : fields) {
    if (const auto tensor = from.elementwise.find(name); tensor != from.elementwise.end()) {
      *std::get<at::Tensor*>(field) = tensor->second;
    }
    if (!values.contains(name)) continue;
    const c10::IValue value = decode_value(values[name], tensors);
    const auto assign = [&]<typename T>(T* target) {
      if constexpr (std::is_same_v<T, Betas>) {
        const auto pair = value.isTuple() ? value.toTupleRef().elements().vec() : value.toListRef().vec();
        *target = {to_number(pair.at(0)), to_number(pair.at(1))};
      } else if constexpr (std::is_arithmetic_v<T>) {
        *target = static_cast<T>(to_number(value));
      }
    };
    std::visit(assign, field);
  }
}

void refuse_python_only(const std::string& kind, const Json& settings) {
  for (const std::string name : {"maximize", "decoupled_weight_decay"}) {
    if (settings.contains(name) && settings[name] == true && (name == "maximize" || kind != "AdamW")) {
      fail(Kind::Unfit, "the optimizer was saved with ", name, "=True, which LibTorch's ", kind, " does not have");
    }
  }
}

}  // namespace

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
                                        const std::vector<LocalTensor>& model) {
  struct Prepared {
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
    // Python's SGD without momentum may leave an empty state, which LibTorch's would try to use.
    if (state.elementwise.empty()) continue;
    auto& made = prepared->states[model.at(index).tensor.unsafeGetTensorImpl()] = type.make_state();
    write_fields(type.state(*made), state, loaded.tensors);
  }
  return [&optimizer, type, prepared] {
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
