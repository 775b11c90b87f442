#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <functional>
#include <type_traits>
#include <utility>
#include <vector>

namespace shoal {
namespace detail {

using Tensors = std::vector<at::Tensor>;

Tensors recompute(std::function<Tensors(const Tensors&)> function, const Tensors& inputs);

}  // namespace detail

/// Activation checkpointing. Calls `callee` on `inputs` but saves only those, and calls it again in backward, with the
/// same random numbers and the same autocast.
///
///     for (const auto& block : blocks) x = shoal::recompute(block, x, mask);
///
/// `callee` is a module's holder, a pointer to a module, or a function. It is copied, and what it refers to must last
/// until backward. It returns a tensor or a vector of them. Apart from parameters, every tensor that needs a gradient
/// must be among `inputs`, which it must not write to. Its side effects, such as a batch norm's on its statistics,
/// happen twice.
///
/// The gradients come from `backward()`. Through a recomputation, torch::autograd::grad and `create_graph` throw.
template <typename Callee, typename... Inputs>
requires(std::is_convertible_v<Inputs, at::Tensor>&&...) auto recompute(Callee callee, const Inputs&... inputs) {
  constexpr bool is_module = requires(Callee each) { each->parameters(); };
  auto call = [callee = std::move(callee)]<std::size_t... Index>([[maybe_unused]] const detail::Tensors& given,
                                                                 std::index_sequence<Index...>) mutable {
    if constexpr (is_module) {
      return callee->forward(given[Index]...);
    } else {
      return callee(given[Index]...);
    }
  };
  using Indices = std::index_sequence_for<Inputs...>;
  using Result = decltype(call({}, Indices()));
  static_assert(std::is_same_v<Result, at::Tensor> || std::is_same_v<Result, detail::Tensors>,
                "What is recomputed returns a tensor or a vector of tensors.");
  detail::Tensors outputs =
      detail::recompute([call = std::move(call)](
                            const detail::Tensors& given) mutable { return detail::Tensors{call(given, Indices())}; },
                        {at::Tensor(inputs)...});
  if constexpr (std::is_same_v<Result, at::Tensor>) {
    return std::move(outputs.front());
  } else {
    return outputs;
  }
}

}  // namespace shoal
