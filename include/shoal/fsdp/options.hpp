#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <cstdint>
#include <optional>

namespace shoal {

/// Shards, their gradients and so the optimizer's state keep the dtype that the model was built with. Only floating
/// tensors are cast.
struct MixedPrecision {
  /// The dtype of the weights in forward and backward.
  std::optional<c10::ScalarType> param_dtype;
  /// The dtype in which gradients are accumulated and reduced. By default, that of the weights in backward.
  std::optional<c10::ScalarType> reduce_dtype;
  std::optional<c10::ScalarType> output_dtype;
  /// Buffers are cast once, when the model is sharded.
  std::optional<c10::ScalarType> buffer_dtype;
  /// Cast the arguments of forward to `param_dtype`.
  bool cast_forward_inputs = true;
};

/// When a unit's backward starts to gather the unit that comes next.
enum class BackwardPrefetch : std::uint8_t {
  Pre,   ///< Before its own gradients are computed.
  Post,  ///< After them, which overlaps less and needs less memory.
  None,
};

/// What is fixed when a unit is made. A unit is a set of parameters that are gathered and reduced together.
struct UnitOptions {
  /// The number of consecutive ranks that hold one copy of the unit between them: 0 for all, 1 to replicate it, and
  /// any other divisor of the world's size for hybrid sharding.
  int shard_size = 0;
  /// False keeps gathered weights from forward to backward (ZeRO-2). By default only the root unit keeps them.
  std::optional<bool> reshard_after_forward;
  /// If not 0, weights are resharded after forward over this many consecutive ranks, a divisor of `shard_size`, and
  /// backward gathers them from those.
  int reshard_size = 0;
  MixedPrecision mixed_precision;
  /// Where the unit computes. By default, where its parameters are; for meta parameters, the CPU.
  std::optional<c10::Device> device;
  /// Keep shards and their gradients, and so the optimizer's state, on the CPU.
  bool offload = false;
  /// Pin offloaded memory, so that copies overlap compute.
  bool pin_memory = true;
  /// SHOAL_SHARED_WEIGHTS: false gathers weights. Otherwise each host keeps one whole copy of them, on the CPU with
  /// Shoal's backend, unless there are several hosts and it would take over a quarter of the memory of any.
  std::optional<bool> shared_weights;
  /// The unit changes its weights in forward, as an Embedding with `max_norm` does. They are gathered, and every
  /// rank's changes reach the shards.
  bool writes_weights = false;
  /// False gives the optimizer one flat shard for each dtype in the unit. Must be equal across units.
  bool use_orig_params = true;
  /// Allow at most two prefetches in flight, and keep the CPU from running ahead of a device. Must be equal across
  /// units.
  bool limit_all_gathers = true;
  /// As the unit's forward starts, gather the unit that followed it last time.
  bool forward_prefetch = true;
  BackwardPrefetch backward_prefetch = BackwardPrefetch::Pre;
};

}  // namespace shoal
