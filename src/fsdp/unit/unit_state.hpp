#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "fsdp/runtime/hosts.hpp"
#include "fsdp/unit/model_adapter.hpp"
#include "fsdp/unit/shard_store.hpp"
#include "fsdp/unit/whole_parameter.hpp"
#include "shoal/backend/fast_paths.hpp"
#include "shoal/fsdp/controls.hpp"

namespace shoal::fsdp {

struct UnitState;

/// With the settings that only Python's side has a use for.
struct AllControls : UnitControls {
  explicit AllControls(const UnitOptions& options);

  /// The program was written for FSDP2, and may count on two things that one process does not do. A write to weights
  /// that it asked to have unsharded ends with them, and a gradient that it assigns ahead of a backward is added.
  bool stands_in = false;
  /// Ranks that have no gradient for a parameter take part in its sums over OuterSpec::axes.
  bool may_be_unused = false;
  /// Its gradients are summed as Microbatches describes.
  bool sums_in_order = false;
  /// May replace the whole gradients, as Gradients::take_whole gives them, just before they are reduced.
  std::function<void(const UnitState&, std::vector<at::Tensor>&)> rework_gradients;
};

/// A unit's settings and its tensors. Each parameter is two of those, a shard and a whole parameter, and the methods
/// here keep them meaning one thing. Those that read shards need refresh() first.
struct UnitState {
  /// A collective. Cuts the values of the first rank that has any into shards.
  UnitState(std::string unit_name, const std::vector<Parameter>& described, UnitGroups unit_mesh,
            const UnitOptions& settings, std::shared_ptr<AllControls> unit_controls);

  /// Reads the shards that the model holds now. See ModelAdapter::refresh.
  void refresh(bool trains = false) { adapter->refresh(store.shards(), store.objects(), trains); }
  /// Lets go of the wrappers around them until the next refresh. Module.to() swaps the contents of a DTensor, which
  /// torch refuses while C++ holds it.
  void rest();
  /// For a unit of payloads, whose parameters' shards may have changed.
  void encode();

  /// For messages: "unit 'blocks.0'".
  std::string title() const;
  /// For a collective. It differs between units even where their names do not.
  std::string label(std::string_view action) const;
  void rename(std::string unit_name, std::vector<std::vector<std::string>> parameter_names);

  bool trainable() const;
  /// Whether a backward leaves gradients in the shards, so that an optimizer step may follow.
  bool syncs_gradients() const;
  bool needs_gathering() const;
  /// Whether the whole parameter's memory is this rank's alone, and is its shard, so that a write needs no merging.
  bool computes_on_shard(std::size_t parameter) const;
  /// The group whose allocator is asked for communication buffers, if any.
  const Group* buffer_allocator() const;
  /// Null unless gradients can be reduced straight from autograd's tensors.
  FastPaths* fast_reduction() const;
  Shard& shard_of(std::size_t parameter) { return store.shards()[store.layout().locations[parameter].piece]; }

  /// Gives the whole parameters the compute dtype and device, and no data.
  void reset_weights();
  /// `segments` are whole, and in the compute dtype.
  void attach_weights(std::span<const at::Tensor> segments);
  void withdraw_weights();
  bool has_exported_weight() const;
  /// Lets autograd leave a gradient that is wider than its weight, where the reduction is.
  void allow_wide_gradients() const;
  c10::ScalarType reduce_dtype(std::size_t segment) const;

  /// Gives a shard and its whole parameters the requires_grad that the user last gave either.
  void merge_requires_grad();
  /// Outdates the whole parameters of the shards that were changed in place since the last call. Returns the first.
  std::optional<std::size_t> take_changed_shard();
  /// Autograd does not count writes through a shard's `.data` or its local tensor, and the values that they change may
  /// all be another rank's. The first has those through `alias` counted. The second tells whether there were any since
  /// its last call.
  void count_writes(std::size_t piece, const at::Tensor& alias);
  bool take_alias_writes();
  /// Takes in what forward assigned to `.data`, where that can reach the shards. Returns whether there was any.
  bool accept_assignments();
  /// Passes on the writes to whole parameters that need no merging. Returns the first parameter with any other.
  std::optional<std::size_t> take_lost_write();
  /// Between passes. See WholeParameter::keep_assignment. Returns whether there was any.
  bool keep_assignments();
  /// The same for WholeParameter::keep_edit. Throws if a write has reached memory that other ranks read.
  void keep_edits(bool shards_changed);
  bool has_edits() const;
  /// Gives each shard its part of an edited parameter, or throws. Returns whether there was any.
  bool write_back(bool shards_changed);
  void drop_edits();
  /// For when the writes so far have reached the shards in another way.
  void forget_writes();
  [[noreturn]] void refuse_write(std::size_t parameter) const;

  std::string name;
  UnitGroups mesh;
  UnitOptions options;
  c10::Device device;
  /// The same on all ranks of the mesh, and different for all their units.
  std::int64_t id;
  Hosts hosts;
  /// Its shard group spans hosts, and those can keep no copy of it.
  bool lacks_mirror = false;
  /// A leader and its companions have the same.
  std::shared_ptr<AllControls> shared_controls;
  AllControls& controls = *shared_controls;
  std::shared_ptr<ModelAdapter> adapter = std::make_shared<ModelAdapter>();
  /// For each parameter, where its first values came from.
  std::vector<Source> sources;
  ShardStore store;
  std::vector<WholeParameter> parameters;
  /// If its parameters are payloads: the codecs that make them, in order.
  std::vector<std::shared_ptr<Codec>> codecs;
  /// The parameters that this rank has written on its own, since its replicas last compared them.
  std::set<std::size_t> written_alone;

 private:
  [[noreturn]] void refuse_edit(const WholeParameter& whole, const char* obstacle) const;

  struct ShardVersion {
    const c10::TensorImpl* tensor = nullptr;
    std::int64_t version = 0;
    c10::VariableVersion of_aliases{0U};
  };
  std::vector<ShardVersion> shard_versions_;
  std::int64_t alias_writes_ = 0;
};

/// Calls `custom.allocate`, and checks what it returns.
at::Tensor allocate_from(CustomCollective& custom, std::int64_t numel, c10::ScalarType dtype, c10::Device device);

}  // namespace shoal::fsdp
