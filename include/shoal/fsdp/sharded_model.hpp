#pragma once

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "shoal/backend/group.hpp"
#include "shoal/fsdp/controls.hpp"
#include "shoal/fsdp/mesh.hpp"
#include "shoal/fsdp/options.hpp"
#include "shoal/fsdp/policies.hpp"
#include "shoal/fsdp/shard.hpp"
#include "shoal/fsdp/statistics.hpp"

namespace torch::optim {
class Optimizer;
}

namespace shoal {

namespace fsdp {
class Model;
}

/// How one parameter is sharded. What a ParallelModule has kept of it is cut again.
struct ShardPlacement {
  // NOLINTNEXTLINE(google-explicit-constructor): a placement function may return a plain Placement.
  ShardPlacement(Placement cut = Placement::shard(0), std::optional<std::vector<std::string>> axes = std::nullopt)
      : placement(cut), shard_axes(std::move(axes)) {}

  /// `shard(dim)`, whose size need not divide, or `replicate()` to keep it whole. If its module has cut that dimension
  /// in stripes that no placement can cut again, the next dimension is taken, or failing that none.
  Placement placement;
  /// Some of the model's data axes, in place of ShardOptions::shard_axes. It is replicated along the others.
  std::optional<std::vector<std::string>> shard_axes;
};

struct ShardOptions {
  /// Chooses the units. Without it, and without `by_hand`, the whole model is one unit.
  UnitPolicy units;
  /// More units, each a list of the names of its modules. It is called by the first of them.
  std::vector<std::vector<std::string>> by_hand;
  /// For every unit.
  UnitOptions settings;
  /// Changes `settings` for one unit. The root unit's name is empty.
  std::function<void(const std::string& name, UnitOptions& settings)> configure;
  /// Parameters to leave as they are: neither sharded nor synchronised.
  std::vector<at::Tensor> ignored;
  /// Fills the parameters and buffers that a module holds itself, for a model with tensors on the meta device. It is
  /// called for every module, in the order of Module::apply, with memory behind one unit or a few at a time. A
  /// floating tensor that it leaves unfilled is an error.
  std::function<void(torch::nn::Module&)> initialize;
  /// For `shard_size` and `reshard_size`, on a world that Group::split cannot divide. A Mesh takes its own.
  GroupMaker make_group;
  /// True gives all ranks rank 0's buffers, and false leaves each its own.
  bool sync_buffers = true;
  /// For a model on a Mesh: its *data axes*, whose ranks see different data, and over which gradients are averaged.
  /// Parameters are sharded over the first list, and replicated over the second. Along any other axis the ranks must
  /// see the same data.
  std::vector<std::string> shard_axes;
  std::vector<std::string> replicate_axes;
  /// Is asked about each parameter, with its whole shape. By default all are cut on dimension 0.
  std::function<ShardPlacement(const std::string& name, c10::IntArrayRef shape)> placement;
};

/// Frees a module's parameters and buffers by moving them to the meta device. Called on each layer as it is built,
/// it lets a model that fits on no rank be given to fully_shard with ShardOptions::initialize.
void defer(torch::nn::Module& module);

/// A model whose parameters are spread over a group: all of Sharded<M> that does not depend on M.
///
/// The module's own parameters have data only inside a pass. The optimizer takes parameters(). Unless noted, all ranks
/// must make the same calls in the same order. Copies refer to the same model.
class ShardedModel {
 public:
  /// Every rank ends up with rank 0's parameters.
  ShardedModel(std::shared_ptr<torch::nn::Module> module, const Group& world, const ShardOptions& options);
  /// The same, except for the parts that a ParallelModule keeps, which each come from the first rank that has that
  /// part.
  ShardedModel(std::shared_ptr<torch::nn::Module> module, const Mesh& mesh, const ShardOptions& options);

  /// This rank's shards, in the order of the module's parameters, and then the ignored parameters. Local.
  std::vector<at::Tensor> parameters() const;
  /// The same tensors, under their parameters' names. A flat shard is called "<unit>._flat_param_<n>". Local.
  torch::OrderedDict<std::string, at::Tensor> named_parameters() const;
  /// The same tensors, with what lies in each. Local.
  std::vector<Shard> shards() const;
  /// For one of parameters(): what lies in it, and how all ranks hold the whole parameter, or the whole flat shard. The
  /// spec's last axes stand for the data axes: "replicas", if there are any, and "shards". Local.
  const Shard& shard_of(const at::Tensor& parameter) const;
  const TensorSpec& spec(const at::Tensor& parameter) const;
  torch::nn::Module& module() const;
  /// A model that was given a Group has the one axis "data".
  const Mesh& mesh() const;
  const Group& world() const;
  /// Where the model computes, also when its shards are offloaded.
  c10::Device device() const;
  void zero_grad(bool set_to_none = true) const;

  /// Scales gradients down to a norm, over all ranks' shards, of at most `max_norm`. Returns the norm before that.
  /// Ignored parameters play no part. On the CPU it throws if ranks that should see the same data have different
  /// gradients.
  at::Tensor clip_grad_norm(double max_norm, double norm_type = 2.0) const;
  /// Does what loss.backward(), optimizer.step() and optimizer.zero_grad() do, but steps each unit as soon as it is
  /// reduced, so that the gradients never all exist. It takes AdamW, Adam, SGD, RMSprop and Adagrad. If it throws, some
  /// units may have been stepped.
  void backward_and_step(const at::Tensor& loss, torch::optim::Optimizer& optimizer) const;
  /// Sets UnitControls::requires_gradient_sync for every unit, and with true requires_all_reduce too. Local.
  void set_requires_gradient_sync(bool sync) const;

  /// Makes every unit's weights present, until reshard() or the end of the next backward.
  void unshard() const;
  /// Releases all weights that are still present.
  void reshard() const;
  /// Runs `body` while the module's parameters are whole, in their own dtype. With `write_back`, each rank then keeps
  /// its part of what `body` left in them. A ParallelModule still has only its own parts.
  void with_full_parameters(const std::function<void()>& body, bool write_back = true) const;

  /// The root unit, whose name is empty, comes first. Local, as are the next four.
  std::vector<std::string> unit_names() const;
  UnitControls& controls(const std::string& unit) const;
  /// Names the units to gather as `unit` starts, in place of the one that came next last time.
  void set_forward_prefetch(const std::string& unit, const std::vector<std::string>& next) const;
  void set_backward_prefetch(const std::string& unit, const std::vector<std::string>& next) const;
  /// Whether ranks read some unit's weights from one copy in shared memory.
  bool shares_weights() const;

  /// Local.
  Counters counters() const;
  /// Covers the time since the previous call.
  TimeSummary time_summary() const;
  /// Has `action` run before each forward pass, in place of any earlier one. A protected run uses it. Local.
  void set_before_forward(std::function<void()> action) const;
  /// Whether a backward without sync has left gradients that the shards do not have yet. Local.
  bool has_unsynced_gradients() const;

 protected:
  /// Runs `body` as a forward pass.
  void run_pass(const std::function<void()>& body) const;
  at::Tensor cast_input(const at::Tensor& tensor) const;
  at::Tensor cast_output(const at::Tensor& tensor) const;

 private:
  friend class MicrobatchRange;
  fsdp::Model& engine() const;
  std::vector<at::Tensor> trained_outside_units() const;

  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace shoal
