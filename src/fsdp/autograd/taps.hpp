#pragma once

#include <torch/csrc/autograd/function.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <variant>

#include "fsdp/gradients/factored.hpp"

namespace shoal::fsdp {

/// A node of autograd's that would build a weight's whole gradient, and can be made to hand over its factors instead.
class Tap {
 public:
  using Factors = std::variant<Product, Lookup>;

  /// For the node's `edge`, which leads to the weight's accumulator, directly or through a transposition.
  static std::optional<Tap> at(torch::autograd::Node& node, std::size_t edge);
  static bool is_transposition(const torch::autograd::Node& node);

  torch::autograd::Node& node() const { return *node_; }
  bool is_lookup() const { return is_lookup_; }
  /// The number of rows in each factor of a product.
  std::int64_t height() const;

  /// Just before the node runs: takes the factors, and cuts the edge so that the node leaves that gradient out. If
  /// anyone could tell the difference, the factors are undefined and the node does as usual.
  Factors open(const at::Tensor& output_gradient);
  /// Just after it has run or failed: mends the edge.
  void close() noexcept;

 private:
  Tap(torch::autograd::Node& node, std::size_t edge, bool is_lookup)
      : node_(node.getptr()), edge_(edge), is_lookup_(is_lookup) {}

  decltype(torch::autograd::Edge::function) node_;
  std::size_t edge_;
  bool is_lookup_;
  torch::autograd::Edge cut_;
};

}  // namespace shoal::fsdp
