#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "fsdp/model/unit.hpp"

namespace shoal::fsdp {

/// What whole parameters are summoned for.
enum class Summoning : std::uint8_t {
  Read,
  Write,
  /// The same as Write, except that parameters with codecs are left as they are.
  Initialise,
  /// The caller has whole values from elsewhere. Nothing is gathered, and no other rank takes part.
  Substitute,
};

/// Private copies of some units' whole parameters, which the user may change. No pass uses those units until end().
class Summons {
 public:
  /// For each unit, a tensor for each parameter.
  using Copies = std::vector<std::vector<at::Tensor>>;

  /// A collective, outside a pass.
  Summons(Unit::List units, Summoning purpose);

  /// In the shards' dtype, and with their requires_grad. Undefined where the purpose gathers none.
  const Copies& copies() const { return copies_; }
  /// Takes back the copies, or what took their places, or after a failure nothing. Their requires_grad reaches the
  /// shards, and if they were summoned to be written, this rank's part of their values.
  void end(const Copies& whole);

 private:
  void check_have_own_memory() const;
  void take_back(std::size_t unit, const ParameterGroup& group, const std::vector<at::Tensor>& whole) const;

  Unit::List units_;
  Summoning purpose_;
  Copies copies_;
  std::vector<std::vector<std::int64_t>> versions_;
};

}  // namespace shoal::fsdp
