#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <vector>

#include "fsdp/runtime/mesh.hpp"
#include "fsdp/unit/model_adapter.hpp"
#include "shoal/fsdp/controls.hpp"
#include "shoal/fsdp/options.hpp"
#include "shoal/fsdp/shard.hpp"

namespace shoal::fsdp {

struct Parameter {
  std::vector<std::string> names;
  /// A leaf with the initial values, or on the meta device. The unit takes it over as the whole parameter that
  /// compute uses: it keeps its identity, gets the compute dtype and device, and has data only while it is present.
  at::Tensor tensor;
  /// Exempt from MixedPrecision::param_dtype.
  bool keep_dtype = false;
};

struct UnitState;

/// A set of parameters that are gathered and reduced together, as an adapter sees it. A Root runs it.
class Unit {
 public:
  /// A collective. Cuts the first rank's values into shards. A tensor on the meta device gets a meta shard,
  /// until the adapter reports a real one. `mesh` stands in for the options' two sizes.
  Unit(std::string name, std::vector<Parameter> parameters, Mesh mesh, const UnitOptions& options);
  ~Unit();
  Unit(const Unit&) = delete;
  Unit& operator=(const Unit&) = delete;

  /// With use_orig_params, one for each parameter, in order, cut like DTensor's Shard(0); a 0-dim parameter is whole
  /// on every rank. Otherwise one for each dtype and requires_grad, cut like torch.chunk from flat_numel(index).
  const std::vector<Shard>& shards() const;
  std::int64_t flat_numel(std::size_t shard) const;
  /// A collective. Takes in shards that the adapter has moved or cast, as the start of a pass does.
  void refresh();

  void set_adapter(std::shared_ptr<ModelAdapter> adapter);
  /// For when the full names become known: the unit's, and each parameter's.
  void rename(std::string name, std::vector<std::vector<std::string>> parameter_names);
  /// Says that the modules of `child` lie inside this unit's, with no other unit between.
  void contain(const std::shared_ptr<Unit>& child);
  /// Says that this unit's modules use a parameter of `owner`, which is then present whenever this unit is.
  void borrow(const std::shared_ptr<Unit>& owner);
  /// An empty list restores the implicit prefetch.
  void set_forward_prefetch(const std::vector<std::shared_ptr<Unit>>& next);
  void set_backward_prefetch(const std::vector<std::shared_ptr<Unit>>& next);

  const std::string& name() const;
  const UnitOptions& options() const;
  UnitControls& controls();
  bool shares_weights() const;

  /// A collective, outside a pass. Returns private copies of the whole parameters, in the shards' dtype.
  std::vector<at::Tensor> gather_whole();
  /// Outside a pass. Sets this rank's shards to its part of `whole`, which has a tensor for each parameter.
  void write_back(const std::vector<at::Tensor>& whole);

  /// For the rest of the engine.
  UnitState& state() const { return *state_; }

 private:
  std::shared_ptr<UnitState> state_;
};

}  // namespace shoal::fsdp
