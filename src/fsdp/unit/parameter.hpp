#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fsdp/runtime/unit_groups.hpp"
#include "shoal/fsdp/mesh.hpp"

namespace shoal::fsdp {

/// How a parameter whose shard is no plain tensor, such as a quantized one, travels. The engine moves its *payloads*,
/// and reduces its gradient like any other.
class Codec {
 public:
  virtual ~Codec() = default;

  /// This rank's payloads, from the shard as it is now. They are matrices, which keep the shapes of the first call, and
  /// the ranks' are joined along their columns.
  virtual std::vector<at::Tensor> encode() = 0;
  /// Makes a whole parameter of the joined payloads. The one `for_passes` is made once, and refill() maintains it.
  virtual at::Tensor decode(const std::vector<at::Tensor>& joined, bool for_passes) = 0;
  /// The payloads of that one have just been given their data, or have lost it.
  virtual void refill(bool present) = 0;
};

/// What other kinds of parallelism, such as tensor parallelism, have done to a parameter before it is sharded.
struct OuterSpec {
  /// The parameter is this rank's local tensor.
  TensorSpec spec;
  /// The axes of its mesh along which the engine reduces nothing.
  std::vector<std::size_t> axes;
  /// How the gradient is placed, if it is a plain tensor and that is not as the parameter is.
  std::optional<std::vector<Placement>> gradient;
};

/// One of a model's parameters, as it is handed to a unit.
struct Parameter {
  std::vector<std::string> names;
  /// A leaf with the initial values, or on the meta device. The unit takes it over as the whole parameter that
  /// compute uses: it keeps its identity, gets the compute dtype and device, and has data only while it is present.
  at::Tensor tensor;
  /// A tensor subclass around `tensor`, if that is the leaf that the modules hold.
  at::Tensor wrapper;
  /// Exempt from MixedPrecision::param_dtype.
  bool keep_dtype = false;
  /// For the copy of a unit with flat shards: the shard that the original lies in.
  std::optional<int> flat_shard;
  /// The dimension that is cut.
  std::int64_t dim = 0;
  /// If they are not the unit's.
  std::optional<UnitGroups> groups;
  std::optional<OuterSpec> outer;
  /// With one, `tensor` is on the meta device, and the adapter keeps the shard.
  std::shared_ptr<Codec> codec;
};

}  // namespace shoal::fsdp
