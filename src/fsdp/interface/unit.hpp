#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fsdp/runtime/unit_groups.hpp"
#include "fsdp/unit/model_adapter.hpp"
#include "fsdp/unit/parameter.hpp"
#include "shoal/fsdp/controls.hpp"
#include "shoal/fsdp/options.hpp"
#include "shoal/fsdp/shard.hpp"

namespace shoal::fsdp {

struct ScheduledUnit;

/// A set of parameters that are gathered and reduced together, as an adapter sees it. A Root runs it.
class Unit {
 public:
  /// A collective. Cuts the values of the first rank that has any into shards. If none has, the shard is on the meta
  /// device, until the adapter reports a real one. `mesh` stands in for the options' two sizes. A `sibling` shares its
  /// controls.
  Unit(std::string name, const std::vector<Parameter>& parameters, UnitGroups mesh, const UnitOptions& options,
       const Unit* sibling = nullptr);
  ~Unit();
  Unit(const Unit&) = delete;
  Unit& operator=(const Unit&) = delete;

  /// With use_orig_params, one for each parameter, in order, cut like DTensor's Shard(dim); a 0-dim parameter is whole
  /// on every rank. Otherwise one for each dtype and requires_grad, cut like torch.chunk from flat_numel(index).
  const std::vector<Shard>& shards() const;
  std::int64_t flat_numel(std::size_t shard) const;
  /// Between passes. Memory for a shard on the meta device, which then need not be copied into place, or undefined.
  at::Tensor blank_shard(std::size_t shard);
  /// Between passes, after shards were cast or moved: frees the memory that they have left. All ranks must have done
  /// so.
  void release_memory();
  /// Has writes through `alias`, which has a version counter of its own, count as the shard's, though not for autograd.
  void count_writes(std::size_t shard, const at::Tensor& alias);
  /// The parameters that lie in a shard, by their place in the constructor's list.
  const std::vector<std::size_t>& parameters_in(std::size_t shard) const;

  /// Without an adapter, each shard is one plain tensor, which the unit holds.
  void set_adapter(std::shared_ptr<ModelAdapter> adapter);
  void use_plain_shards();
  /// For when the full names become known: the unit's, and each parameter's.
  void rename(std::string name, std::vector<std::vector<std::string>> parameter_names);
  /// Says that the modules of `child` lie inside this unit's, with no other unit between.
  void contain(const std::shared_ptr<Unit>& child);
  /// Says that `companion` has more parameters of this unit's own modules. The two are then held, prefetched and
  /// unsharded together. It should be a sibling.
  void accompany(const std::shared_ptr<Unit>& companion);
  /// Before it has a root. Makes `wrapper`, a tensor subclass, the leaf that the modules hold for the parameter.
  void set_wrapper(std::size_t parameter, at::Tensor wrapper);
  /// Says that this unit's modules use a parameter of `owner`, which is then present whenever this unit is.
  void borrow(const std::shared_ptr<Unit>& owner);
  /// An empty list restores the implicit prefetch.
  void set_forward_prefetch(const std::vector<std::shared_ptr<Unit>>& next);
  void set_backward_prefetch(const std::vector<std::shared_ptr<Unit>>& next);

  const std::string& name() const;
  const UnitOptions& options() const;
  UnitControls& controls();
  /// True also asks for the all-reduce between replicas, so that the next backward leaves gradients in the shards.
  void set_requires_gradient_sync(bool sync);
  /// Between passes. See UnitGroups::scatter and UnitState::reworks_gradients.
  void set_scatter_group(std::optional<Group> group);
  void set_reworks_gradients(bool reworks);
  /// See UnitState::stands_in.
  void set_stands_in(bool stands_in);
  /// Has the next backward reduce the unit, although it names its inputs and this rank may not reach them.
  void expect_gradients();
  /// Drops the gradients that wait for a sync, on all ranks. It does nothing during a backward, and neither do the next
  /// two.
  void discard_unsynced_gradients();
  /// Sets those of some parameters to none or to zero, on this rank.
  void zero_unsynced_gradients(const std::vector<std::size_t>& parameters, bool set_to_none);
  /// The same, and also the gradients in their shards. The whole parameters then have no decoys to be zeroed.
  void zero_gradients(const std::vector<std::size_t>& parameters, bool set_to_none);
  /// Between a forward and its backward: gives a whole parameter zeros to add to, if its gradient is in the shard.
  void open_gradient(std::size_t parameter);
  bool has_unsynced_gradients() const;
  bool shares_weights() const;
  bool is_running() const;
  bool reshards_after_forward() const;

  /// Once it has a root. Makes the unit present and exposed until reshard(), the end of the next backward, or the end
  /// of its next forward if it reshards after forward. With `async` the gather only starts; call again without it to
  /// wait.
  void unshard(bool async = false);
  /// Whether it has its weights between passes, for any reason.
  bool is_unsharded() const;
  /// Ends that, with no word to other ranks. What the user has written to the weights reaches the shards.
  void put_shards_back();
  /// The same, and releases the weights that a backward would want.
  void reshard();

  /// A collective, outside a pass. Returns private copies of the whole parameters, in the shards' dtype, and with their
  /// requires_grad.
  std::vector<at::Tensor> gather_whole();
  /// The same, for copies that the user may change. No pass uses the unit until dismiss().
  std::vector<at::Tensor> summon();
  /// With plain shards, before summoned copies that will be written back. It may be a collective; see own_memory.hpp.
  void check_has_own_memory(const std::vector<std::shared_ptr<Unit>>& units) const;
  /// Takes back a tensor for each parameter, or none after a failure. Their requires_grad reaches the shards, and with
  /// `write_back` this rank's part of their values.
  void dismiss(const std::vector<at::Tensor>& whole, bool write_back);
  /// The tensor that compute uses for the parameter.
  const at::Tensor& whole(std::size_t parameter) const;

  /// A collective, outside a pass. For shards that each rank has filled on its own: wherever ranks hold the same
  /// elements, they all get the first one's.
  void agree_on_values();

 private:
  friend class Root;
  std::shared_ptr<ScheduledUnit> state_;
};

}  // namespace shoal::fsdp
