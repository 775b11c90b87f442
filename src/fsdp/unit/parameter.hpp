#pragma once

#include <ATen/core/Tensor.h>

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
};

}  // namespace shoal::fsdp
