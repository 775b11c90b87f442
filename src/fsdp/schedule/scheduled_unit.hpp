#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "fsdp/gradients/decoys.hpp"
#include "fsdp/gradients/gradients.hpp"
#include "fsdp/schedule/timeline.hpp"
#include "fsdp/unit/unit_state.hpp"
#include "fsdp/weights/mirrored_weights.hpp"
#include "fsdp/weights/weights.hpp"

namespace shoal::fsdp {

class Schedule;

/// Who may write a unit's shards.
enum class Phase : std::uint8_t {
  Resting,   ///< The user.
  Running,   ///< Nobody: a pass has prepared the unit, and other ranks may be reading them.
  Summoned,  ///< The engine, when the user's whole copies come back.
};

/// Why a unit has its weights between passes. Python's modules then hold the whole parameters, as FSDP2's do. C++ has
/// only gathered weights carried, and leaves them in place from a forward to its backward without saying so here.
enum class Retention : std::uint8_t {
  None,
  Kept,     ///< It does not reshard after forward.
  Carried,  ///< It does not reshard after backward, and no optimizer step can follow the last one.
  Pinned,   ///< The user unsharded it.
};

/// What a pass needs a unit for.
enum class Purpose : std::uint8_t { Training, Evaluation, Backward };

/// What the user has done to a unit's shards since its last pass.
struct Changes {
  /// Some shard was replaced, or changed in a way that is counted. All ranks that did the same know it.
  bool known = false;
  /// A watched shard that has other values on this rank.
  std::optional<std::size_t> written;

  bool any() const { return known || written; }
};

/// A unit with its weights, its gradients, and its place in a schedule.
struct ScheduledUnit : UnitState {
  using UnitState::UnitState;
  using Links = std::vector<std::weak_ptr<ScheduledUnit>>;

  bool is_pinned() const { return retention == Retention::Pinned; }
  /// Whether a write to the retained weights lasts only as long as they are retained.
  bool has_passing_edits() const { return controls.stands_in && (is_pinned() || retention == Retention::Carried); }
  bool reshards_after_forward() const { return controls.reshard_after_forward.value_or(leader().index != 0); }
  /// Whether a forward leaves the weights in place.
  bool keeps_weights() const { return !reshards_after_forward() || (parameters.empty() && companions.empty()); }
  bool has_weights() const { return weights && weights->presence() == Presence::Present; }
  /// The unit that this one is a companion of, or else this one.
  const ScheduledUnit& leader() const;
  /// The leader, and then its companions. They are needed together.
  c10::SmallVector<ScheduledUnit*, 3> with_companions();
  bool has_gathered_weights() const { return weights && !weights->resident(); }
  /// Whether each host would need a copy of its own to share the weights.
  bool is_shared_across_hosts() const { return hosts.shards_apart && store.sharing() == Sharing::Host; }
  /// Null for other kinds of weights.
  MirroredWeights* mirror() const { return dynamic_cast<MirroredWeights*>(weights.get()); }

  /// After refresh(). Adds all that the user has done to the unit's tensors to `changes`, and writes no
  /// memory that other ranks read. Edits of retained weights reach the shards, unless the pass with this purpose will
  /// retain those too: the user may yet undo them, and until then they may be each rank's own.
  void notice_changes(std::optional<Purpose> purpose = std::nullopt);
  /// A collective, after that and unguard(). Brings the shards into their blocks. New dtypes end `weights`.
  void adopt_shards();
  /// Ranks read retained weights at times that no other rank knows of. So where those are shared, writes to the weights
  /// and to the shards go to private copies, until a barrier has shown that no rank reads them.
  void guard();
  void unguard();
  void end_weights();

  Gradients gradients{*this};
  Decoys decoys{gradients};
  /// Made and ended by the schedule.
  std::unique_ptr<Weights> weights;

  Phase phase = Phase::Resting;
  Retention retention = Retention::None;
  /// Those that the weights have yet to follow.
  Changes changes;
  /// A forward has held it since it last had no retention.
  bool was_called = false;
  /// A forward with gradients has held it since the last backward or optimizer's step.
  bool awaits_backward = false;
  /// That forward found it retained, so nodes that were made earlier may need its weights too.
  bool is_used_ahead = false;
  Purpose last_purpose = Purpose::Training;
  /// The running calls and spans of backward that need the weights.
  int holds = 0;
  /// The optimizer changes its shards in this backward, so the pass must not use it again.
  bool is_stepped = false;
  /// While it is pinned. It does not count among the holds.
  Hold pin;
  /// With writes_weights: the weights as the first hold of this forward found them.
  std::vector<at::Tensor> before_writes;

  std::weak_ptr<ScheduledUnit> parent;
  bool has_children = false;
  /// A companion has more parameters of its parent's own modules: those on another mesh, say.
  bool is_companion = false;
  Links companions;
  Links borrowed;
  Links forward_prefetch;
  Links backward_prefetch;
  std::weak_ptr<Schedule> schedule;
  std::size_t index = 0;
};

/// While it lives, the unit has the shards that the model holds now. A running unit has them anyway.
class CurrentShards {
 public:
  explicit CurrentShards(ScheduledUnit& unit);
  ~CurrentShards();
  CurrentShards(const CurrentShards&) = delete;
  CurrentShards& operator=(const CurrentShards&) = delete;

 private:
  ScheduledUnit* unit_;
};

}  // namespace shoal::fsdp
