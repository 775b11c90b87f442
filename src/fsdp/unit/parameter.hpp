#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace shoal::fsdp {

/// One of a model's parameters, as it is handed to a unit.
struct Parameter {
  std::vector<std::string> names;
  /// A leaf with the initial values, or on the meta device. The unit takes it over as the whole parameter that
  /// compute uses: it keeps its identity, gets the compute dtype and device, and has data only while it is present.
  at::Tensor tensor;
  /// Exempt from MixedPrecision::param_dtype.
  bool keep_dtype = false;
  /// For the copy of a unit with flat shards: the shard that the original lies in.
  std::optional<int> flat_shard;
  /// The dimension that is cut.
  std::int64_t dim = 0;
  /// Its gradient goes through ModelAdapter::unwrap_whole_gradient.
  bool adapts_gradient = false;
  /// False if it is here for its gradient alone, as all of its unit's parameters then are. `tensor` is on the meta
  /// device. The adapter keeps the shard, in any form, and gives the wrapper its values.
  bool has_values = true;
};

}  // namespace shoal::fsdp
