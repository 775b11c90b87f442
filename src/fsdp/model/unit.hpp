#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fsdp/model/parameter_group.hpp"
#include "fsdp/model/shared_memory.hpp"
#include "fsdp/unit/unit_state.hpp"

namespace shoal::fsdp {

/// Makes the adapter for some of a unit's parameters and shards, which it is given by their places in the unit.
using AdapterMaker =
    std::function<std::shared_ptr<ModelAdapter>(std::vector<std::size_t> parameters, std::vector<std::size_t> shards)>;

/// All that a language says about the parameters of some modules.
struct UnitDescription {
  std::string name;
  std::vector<Parameter> parameters;
  /// They stand in for the options' two sizes.
  UnitGroups groups;
  UnitOptions options;
  /// Without one, each shard is one plain tensor, which the unit holds.
  AdapterMaker make_adapter;
};

enum class Direction : std::uint8_t { Forward, Backward };

/// The parameters of some modules, which are needed together. A Model runs it.
///
/// Parameters are known by their places in the description. Shards come in the order of their first parameters.
class Unit {
 public:
  using List = std::vector<std::shared_ptr<Unit>>;

  /// A collective. Cuts the values of the first rank that has any into shards. If none has, the shard is on the meta
  /// device, until the adapter reports a real one.
  explicit Unit(UnitDescription description);

  /// Says that the modules of `child` lie inside this unit's, with no other unit between.
  void contain(const std::shared_ptr<Unit>& child);
  /// Says that this unit's modules use a parameter of `owner`, which is then present whenever this unit is.
  void borrow(const std::shared_ptr<Unit>& owner) { lenders_.push_back(owner); }
  const List& lenders() const { return lenders_; }
  bool is_outermost() const { return is_outermost_; }
  /// An empty list restores the implicit prefetch.
  void set_prefetch(Direction direction, const List& next);
  List prefetched(Direction direction) const;
  /// For when the full names become known: the unit's, and each parameter's.
  void rename(std::string name, const std::vector<std::vector<std::string>>& parameter_names);
  /// A collective, before its model starts. Some parameters travel through codecs from now on.
  void set_codecs(const std::map<std::size_t, std::shared_ptr<Codec>>& codecs);

  const std::string& name() const { return name_; }
  const UnitOptions& options() const { return options_; }
  AllControls& controls() const { return *controls_; }
  /// True also asks for the all-reduce between replicas, so that the next backward leaves gradients in the shards.
  void set_requires_gradient_sync(bool sync) const;
  /// Between passes. Sets UnitGroups::scatter for the parameters that are sharded over `shard`.
  void set_scatter_group(const Group& shard, const std::optional<Group>& scatter) const;

  std::size_t parameter_count() const { return parameters_.size(); }
  /// The tensor that compute uses for the parameter.
  const at::Tensor& whole(std::size_t parameter) const;
  /// With use_orig_params, one for each parameter, cut like DTensor's Shard(dim); a 0-dim parameter is whole on every
  /// rank. Otherwise one for each dtype and requires_grad, cut like torch.chunk from flat_numel().
  std::size_t shard_count() const { return shards_.size(); }
  const Shard& shard(std::size_t index) const;
  std::vector<std::size_t> parameters_in(std::size_t shard) const;
  std::int64_t flat_numel(std::size_t shard) const;
  /// Between passes. Memory for a shard on the meta device, which then need not be copied into place, or undefined.
  at::Tensor blank_shard(std::size_t shard) const;
  /// Between passes, after all ranks have cast or moved shards: frees the memory that those have left.
  void release_memory() const;
  /// Has writes through `alias`, which has a version counter of its own, count as the shard's, though not for autograd.
  void count_writes(std::size_t shard, const at::Tensor& alias) const;

  /// Has the next backward reduce the parameter, although it names its inputs and this rank may not reach them.
  void expect_gradient(std::size_t parameter) const;
  /// Drops the gradients that wait for a sync, on all ranks. It does nothing during a backward, and neither do the next
  /// two.
  void discard_unsynced_gradients() const;
  /// Sets those of some parameters to none or to zero, on this rank.
  void zero_unsynced_gradients(const std::vector<std::size_t>& parameters, bool set_to_none) const;
  /// The same, and also the gradients in their shards. The whole parameters then have no decoys to be zeroed.
  void zero_gradients(const std::vector<std::size_t>& parameters, bool set_to_none) const;
  /// Between a forward and its backward: gives a whole parameter zeros to add to, if its gradient is in the shard.
  void open_gradient(std::size_t parameter) const;
  bool has_unsynced_gradients() const;

  /// The number of its parameter groups whose weights a host maps once.
  int shared_groups() const;
  bool is_running() const;
  bool is_summoned() const;
  bool reshards_after_forward() const;
  /// Once its model has started. Makes the unit present and exposed until reshard(), the end of the next backward, or
  /// the end of its next forward if it reshards after forward. With `async` the gather only starts; call again without
  /// it to wait.
  void unshard(bool async = false) const;
  /// Whether it has its weights between passes, for any reason.
  bool is_unsharded() const;
  /// Ends that, with no word to other ranks. What the user has written to the weights reaches the shards.
  void put_shards_back() const;
  /// The same, and releases the weights that a backward would want.
  void reshard() const;

  /// A collective, outside a pass. Private copies of the whole parameters that have no codec, in the shards' dtype, and
  /// with their requires_grad.
  std::vector<at::Tensor> gather_whole() const;
  /// A collective, outside a pass. For shards that each rank has filled on its own: wherever ranks hold the same
  /// elements, they all get the first one's.
  void agree_on_values() const;
  /// Adds the groups along all axes on which its parameters lie.
  void list_groups(std::vector<Group>& groups) const;

 private:
  friend class Model;
  friend class Summons;

  /// A parameter's or a shard's group, and its place there.
  struct Member {
    std::size_t group = 0;
    std::size_t index = 0;
  };
  using PieceAction = c10::function_ref<void(Gradients&, std::size_t piece, const std::vector<std::size_t>&)>;

  void make_groups(const std::vector<Parameter>& parameters, const UnitGroups& own);
  ScheduledUnit& leader() const { return *groups_.front().state; }
  ScheduledUnit& state_of(Member member) const { return *groups_[member.group].state; }
  /// The leader, and all its companions.
  std::vector<std::shared_ptr<ScheduledUnit>> states() const;
  /// Tells the schedule of the links to other units.
  void link() const;
  void for_each_piece(const std::vector<std::size_t>& parameters, PieceAction action) const;

  std::string name_;
  UnitOptions options_;
  std::shared_ptr<AllControls> controls_;
  AdapterMaker make_adapter_;
  /// The first has the parameters that nothing sets apart, if any.
  std::vector<ParameterGroup> groups_;
  std::vector<Member> parameters_;
  std::vector<Member> shards_;
  std::vector<Overlap> overlaps_;

  List children_;
  List lenders_;
  bool is_outermost_ = true;
  std::map<Direction, std::vector<std::weak_ptr<Unit>>> prefetches_;
  /// All units of its latest model.
  std::weak_ptr<const List> model_;
};

}  // namespace shoal::fsdp
