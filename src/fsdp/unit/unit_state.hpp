#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "fsdp/gradients/gradients.hpp"
#include "fsdp/unit/shard_store.hpp"
#include "fsdp/unit/unit.hpp"
#include "fsdp/weights/weights.hpp"
#include "shoal/backend/fast_paths.hpp"

namespace shoal::fsdp {

class Schedule;

/// A unit, as the rest of the engine sees it.
struct UnitState : std::enable_shared_from_this<UnitState> {
  UnitState(std::string unit_name, std::vector<Parameter> unit_parameters, Mesh unit_mesh, const UnitOptions& settings);

  /// For messages: "unit 'blocks.0'".
  std::string title() const;
  /// For a collective. It differs between units even where their names do not.
  std::string label(std::string_view action) const;

  /// Takes in what the user did to the shards. A new layout ends `weights`.
  Adoption adopt_shards();
  /// Gives each whole parameter the requires_grad of its shard.
  void copy_requires_grad();
  bool trainable() const;
  /// Whether a backward leaves gradients in the shards, so that an optimizer step may follow.
  bool syncs_gradients() const;
  bool needs_gathering() const;
  /// The group whose allocator is asked for communication buffers, if any.
  const Group* buffer_allocator() const;
  /// Null unless gradients can be reduced straight from autograd's tensors.
  FastPaths* fast_reduction() const;

  /// Gives the whole parameters the compute dtype and device, and no data.
  void empty_parameters();
  /// `segments` are whole, and in the compute dtype.
  void attach_weights(std::span<const at::Tensor> segments) const;
  void withdraw_weights() const;
  void write_absence_messages();

  std::string name;
  std::vector<Parameter> parameters;
  Mesh mesh;
  UnitOptions options;
  c10::Device device;
  /// The same on all ranks of the mesh, and different for all their units.
  std::int64_t id;
  UnitControls controls;
  std::shared_ptr<ModelAdapter> adapter = std::make_shared<ModelAdapter>();
  ShardStore store;
  Gradients gradients;
  /// For each parameter, the tensor that owns its storage, and what an access says while it is absent.
  std::vector<at::Tensor> weight_handles;
  std::vector<std::string> absence_messages;

  using Links = std::vector<std::weak_ptr<UnitState>>;
  std::weak_ptr<UnitState> parent;
  bool has_children = false;
  Links borrowed;
  Links forward_prefetch;
  Links backward_prefetch;

  /// The root that runs the unit, and the unit's place there.
  std::weak_ptr<Schedule> schedule;
  std::size_t index = 0;
  /// Made and ended by that root.
  std::unique_ptr<Weights> weights;
};

/// Calls `custom.allocate`, and checks what it returns.
at::Tensor allocate_from(CustomCollective& custom, std::int64_t numel, c10::ScalarType dtype, c10::Device device);

}  // namespace shoal::fsdp
