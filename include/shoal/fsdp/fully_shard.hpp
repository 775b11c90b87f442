#pragma once

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "shoal/backend/group.hpp"
#include "shoal/fsdp/sharded_model.hpp"

namespace shoal {
namespace detail {

template <typename T, template <typename...> class Template>
inline constexpr bool is_instance = false;
template <typename... Ts, template <typename...> class Template>
inline constexpr bool is_instance<Template<Ts...>, Template> = true;

template <typename T>
inline constexpr bool has_tensors = std::is_same_v<T, at::Tensor>;
template <typename T>
inline constexpr bool has_tensors<std::vector<T>> = has_tensors<T>;
template <typename T>
inline constexpr bool has_tensors<std::optional<T>> = has_tensors<T>;
template <typename A, typename B>
inline constexpr bool has_tensors<std::pair<A, B>> = has_tensors<A> || has_tensors<B>;
template <typename... Ts>
inline constexpr bool has_tensors<std::tuple<Ts...>> = (has_tensors<Ts> || ...);

/// Replaces each tensor in `value` with `cast` of it.
template <typename T, typename Cast>
void cast_tensors(T& value, const Cast& cast) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    value = cast(value);
  } else if constexpr (!has_tensors<T>) {
    return;
  } else if constexpr (is_instance<T, std::vector>) {
    for (auto& element : value) cast_tensors(element, cast);
  } else if constexpr (is_instance<T, std::optional>) {
    if (value) cast_tensors(*value, cast);
  } else {
    std::apply([&](auto&... elements) { (cast_tensors(elements, cast), ...); }, value);
  }
}

template <typename M>
std::shared_ptr<M> pointer_to(const torch::nn::ModuleHolder<M>& module) {
  return module.ptr();
}

template <typename M>
std::shared_ptr<M> pointer_to(std::shared_ptr<M> module) {
  return module;
}

}  // namespace detail

/// What fully_shard and replicate return. torch::nn modules have no hooks, so every use of the weights goes through
/// forward() or run().
template <typename M>
class Sharded : public ShardedModel {
 public:
  Sharded(std::shared_ptr<M> module, const Group& world, const ShardOptions& options)
      : ShardedModel(module, world, options), module_(std::move(module)) {}
  Sharded(std::shared_ptr<M> module, const Mesh& mesh, const ShardOptions& options)
      : ShardedModel(module, mesh, options), module_(std::move(module)) {}

  /// The module's forward, as a pass. Mixed precision casts tensors, also in vectors, tuples, pairs and optionals.
  template <typename... Args>
  auto forward(Args&&... args) const {
    return run([&](M& module) {
      const auto call = [&] { return module.forward(input(std::forward<Args>(args))...); };
      if constexpr (std::is_void_v<decltype(call())>) {
        call();
      } else {
        auto result = call();
        detail::cast_tensors(result, [this](const at::Tensor& tensor) { return cast_output(tensor); });
        return result;
      }
    });
  }

  template <typename... Args>
  auto operator()(Args&&... args) const {
    return forward(std::forward<Args>(args)...);
  }

  /// Calls `function(module, args...)` as a pass, with no casts: `model.run(&GptImpl::generate, prompt)`.
  template <typename Function, typename... Args>
  auto run(Function&& function, Args&&... args) const {
    const auto call = [&] { return std::invoke(function, *module_, std::forward<Args>(args)...); };
    if constexpr (std::is_void_v<decltype(call())>) {
      run_pass(call);
    } else {
      std::optional<decltype(call())> result;
      run_pass([&] { result.emplace(call()); });
      return std::move(*result);
    }
  }

  /// For what does not read weights, such as `model->eval()`.
  M* operator->() const { return module_.get(); }

 private:
  template <typename T>
  decltype(auto) input(T&& argument) const {
    // A container that forward could change, such as a cache, is passed on as it is.
    constexpr bool writable = std::is_lvalue_reference_v<T> && !std::is_const_v<std::remove_reference_t<T>>;
    using Value = std::remove_cvref_t<T>;
    if constexpr (std::is_same_v<Value, at::Tensor> || (detail::has_tensors<Value> && !writable)) {
      Value copy = std::forward<T>(argument);
      detail::cast_tensors(copy, [this](const at::Tensor& tensor) { return cast_input(tensor); });
      return copy;
    } else {
      return std::forward<T>(argument);
    }
  }

  std::shared_ptr<M> module_;
};

/// Spreads a module, given by its holder or a shared_ptr, over `ranks`, which is a Group or a Mesh. All of them must
/// call it.
///
///     shoal::fully_shard(module, world, {.units = shoal::of_type<Block>()});
///     shoal::fully_shard(module, mesh, {.units = shoal::of_type<Block>(), .shard_axes = {"data"}});
template <typename Module, typename Ranks>
auto fully_shard(const Module& module, const Ranks& ranks, const ShardOptions& options = {}) {
  return Sharded(detail::pointer_to(module), ranks, options);
}

/// Keeps the whole module on every rank and averages gradients (DDP). Units only set how gradients are batched.
template <typename Module, typename Ranks>
auto replicate(const Module& module, const Ranks& ranks, ShardOptions options = {}) {
  constexpr std::int64_t bucket_elements = std::int64_t{4} << 20;
  options.settings.shard_size = 1;
  if (!options.units && options.by_hand.empty()) options.units = of_size(bucket_elements);
  return fully_shard(module, ranks, options);
}

}  // namespace shoal
