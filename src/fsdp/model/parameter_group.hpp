#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "fsdp/schedule/scheduled_unit.hpp"

namespace shoal::fsdp {

/// Those of a unit's parameters that one collective can move: they lie on the same ranks, and all or none have codecs.
/// The schedule takes each for a unit. The first is the *leader*, and the others are its *companions*.
struct ParameterGroup {
  std::shared_ptr<ScheduledUnit> state;
  /// By their places in the unit.
  std::vector<std::size_t> parameters;
  /// With codecs, `state` has only the gradients. The payloads are the frozen parameters of a further companion.
  std::shared_ptr<ScheduledUnit> payloads;
  std::vector<std::size_t> payload_counts;

  bool has_codecs() const { return !state->store.has_values(); }
  /// A collective, before the first pass, as a payload's shape is known only once its shard has values. Makes the
  /// payloads, and the whole parameters around them.
  void start_codecs();

  /// Collectives, outside a pass. See Unit.
  std::vector<at::Tensor> gather_whole() const;
  void agree_on_values() const;
  /// Takes a whole tensor for each parameter. Their requires_grad reaches the shards, and with `write_back` this rank's
  /// part of their values.
  void take_back(const std::vector<at::Tensor>& whole, bool write_back) const;

  /// Between a list for its own parameters and one for all of the unit's.
  void scatter(const std::vector<at::Tensor>& own, std::vector<at::Tensor>& all) const;
  std::vector<at::Tensor> select(const std::vector<at::Tensor>& all) const;
};

/// A collective. The leader has the groups `own` and no codecs, and may have no parameters.
std::vector<ParameterGroup> make_parameter_groups(const std::string& name, const std::vector<Parameter>& parameters,
                                                  const UnitGroups& own, const UnitOptions& options,
                                                  const std::shared_ptr<AllControls>& controls);

}  // namespace shoal::fsdp
