#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "shoal/backend/group.hpp"

namespace shoal {

/// A replacement for one of a unit's collectives. Buffers are flat, with one equal block per rank. Reductions sum.
class CustomCollective {
 public:
  virtual ~CustomCollective() = default;

  /// What errors call it.
  virtual std::string name() const = 0;
  /// Returns the buffer for one call.
  virtual at::Tensor allocate(std::int64_t numel, c10::ScalarType dtype, c10::Device device) = 0;
  /// Runs the collective. For an all-reduce, `output` is `input`. Returns null if there is nothing to wait for.
  virtual c10::intrusive_ptr<c10d::Work> run(const at::Tensor& output, const at::Tensor& input, const Group& group) = 0;
};

/// The settings of a unit that may change between passes. All ranks must set them alike.
class UnitControls {
 public:
  /// False leaves gradients on their ranks, adding up until a backward in which this is true.
  bool requires_gradient_sync = true;
  /// False scatters gradients among the shards but puts off their all-reduce between replicas.
  bool requires_all_reduce = true;
  /// Starts as UnitOptions::reshard_after_forward.
  std::optional<bool> reshard_after_forward;
  /// False keeps gathered weights after a backward that does not sync gradients, for the next forward.
  bool reshard_after_backward = true;
  /// False skips the gather in backward, for a unit whose backward does not read its weights.
  bool unshard_in_backward = true;
  /// True gives gathered weights a buffer of their own, so that their addresses never change.
  bool keep_unsharded_storage = false;
  /// True casts and gathers on the current stream, from the next forward on.
  bool unshard_in_current_stream = false;
  /// The sum of the ranks' gradients is divided by this. By default, by the number of ranks.
  std::optional<double> gradient_divide_factor;
  /// Called with this rank's reduced gradients, as a flat tensor that it may change, before they reach the shards.
  std::function<void(const at::Tensor&)> all_reduce_hook;
  /// True divides after that hook instead of before it, unless the reduction is in float16.
  bool force_sum_reduction = false;
  /// How many reductions may run beside compute. Each holds a buffer as large as its unit's gradients.
  int max_reductions_in_flight = 1;

  /// A unit with a custom all-gather gathers its weights, even where they could be shared. Null restores the default.
  void set_custom_all_gather(std::shared_ptr<CustomCollective> custom) { all_gather_ = std::move(custom); }
  void set_custom_reduce_scatter(std::shared_ptr<CustomCollective> custom) { reduce_scatter_ = std::move(custom); }
  /// For the all-reduce between replicas.
  void set_custom_all_reduce(std::shared_ptr<CustomCollective> custom) { all_reduce_ = std::move(custom); }
  /// Takes communication buffers from the group's allocator, where it has one for the device. A custom collective
  /// may be set afterwards. If one has been set already, this throws std::invalid_argument and changes nothing.
  void set_allocate_memory_from_process_group_for_comm(bool enable);

  const std::shared_ptr<CustomCollective>& custom_all_gather() const { return all_gather_; }
  const std::shared_ptr<CustomCollective>& custom_reduce_scatter() const { return reduce_scatter_; }
  const std::shared_ptr<CustomCollective>& custom_all_reduce() const { return all_reduce_; }
  bool allocates_from_group() const { return allocates_from_group_; }

 private:
  std::shared_ptr<CustomCollective> all_gather_;
  std::shared_ptr<CustomCollective> reduce_scatter_;
  std::shared_ptr<CustomCollective> all_reduce_;
  bool allocates_from_group_ = false;
};

}  // namespace shoal
