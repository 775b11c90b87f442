#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "fsdp/gradients/reducer.hpp"
#include "fsdp/gradients/usage_exchange.hpp"
#include "fsdp/runtime/context.hpp"
#include "fsdp/schedule/backward_watch.hpp"
#include "fsdp/schedule/root.hpp"
#include "fsdp/schedule/timeline.hpp"
#include "fsdp/schedule/touch_watch.hpp"
#include "fsdp/unit/unit_state.hpp"

namespace shoal::fsdp {

/// Decides when each unit of a root is present, and when its gradients are reduced. Root describes the interface.
///
/// A pass is an outermost call, a backward, or an explicit unshard or reshard; passes inside a pass join it. A unit is
/// prepared before its first use in a pass, and held while code that uses it runs. Ranks may write their shards
/// between passes without notice, so where weights are shared a barrier follows the preparing and ends the pass.
class Schedule final : public BackwardObserver, public std::enable_shared_from_this<Schedule> {
 public:
  // schedule.cpp: units, passes and holds.
  Schedule(std::vector<std::shared_ptr<UnitState>> units, Calls calls);
  ~Schedule() override;
  /// Takes the units from their earlier schedules, and starts to watch for backwards.
  void start();
  void reset();
  void unshard(UnitState& unit, bool async);
  void reshard(UnitState& unit);
  /// Checks that no pass is open, and drops what was made from the unit's shards.
  void prepare_for_writes(UnitState& unit);
  bool is_weight(const at::Tensor& tensor) const;
  void set_post_optimizer_event(Marker event) { post_optimizer_ = std::move(event); }
  Context& context() { return context_; }
  std::span<const std::shared_ptr<UnitState>> units() const { return units_; }

  // schedule_forward.cpp
  void enter(UnitState& unit);
  void leave(UnitState& unit, bool failed);

  // schedule_backward.cpp
  void on_backward(const Graph& graph) override;
  void finish_gradients();

 private:
  struct Backward;

  struct Hold {
    std::size_t unit = 0;
    /// Null if nothing is recorded.
    std::shared_ptr<Recording> recording;
    std::size_t span = 0;
  };

  /// What the schedule knows of one unit.
  struct Entry {
    std::optional<std::size_t> parent;
    bool prepared = false;
    bool exposed = false;
    int holds = 0;
    /// From an explicit unshard. It does not count among the holds.
    std::optional<Hold> pin;
    /// Kept after a backward that no optimizer step can follow, so still valid in the next forward.
    bool carried = false;
    /// The sum of the whole parameters' versions, which shows a write.
    std::int64_t version = 0;
    std::vector<at::Tensor> before_writes;
  };

  struct Call {
    std::size_t unit = 0;
    std::size_t backward_depth = 0;
    std::shared_ptr<Recording> recording;
    /// It made `recording`, and opened a pass.
    bool outermost = false;
    bool grad_enabled = false;
    std::vector<Hold> holds;
    std::vector<Hold> touched;
  };

  std::size_t index_of(const UnitState& unit) const;
  bool is_within(std::size_t unit, std::size_t ancestor) const;
  void retire(Schedule& successor);
  void drop_weights() noexcept;

  void open_pass(const char* kind);
  void prepare(std::span<const std::size_t> units, bool forward);
  bool prepare_weights(std::size_t unit);
  void await_shards(const Marker& written);
  void note_shared(const UnitState& unit, std::vector<Group>& groups) const;
  /// With `failed`, it does not throw. Without `barrier`, it does not communicate.
  void close_pass(bool failed, bool barrier = true);
  void end_transfers(bool barrier);
  void check_unwritten(std::size_t unit);
  void set_exposed(std::size_t unit, bool exposed);
  void run_gradient_hooks();

  std::shared_ptr<Recording> begin_recording(bool lasting);
  void end_recording(const std::shared_ptr<Recording>& recording);
  Hold begin_span(std::size_t unit, std::shared_ptr<Recording> recording, std::uint64_t node, bool grad_enabled);
  /// Returns whether backward will want the unit.
  bool end_span(const Hold& hold);
  void unpin(std::size_t unit);
  void prefetch(std::size_t unit);
  void prefetch(const UnitState::Links& units);

  void begin_call(Call& call);
  Hold hold_for_forward(std::size_t unit, const Call& call, std::uint64_t node);
  void release_after_forward(const Hold& hold, bool failed);
  void end_call(bool failed);
  void touch(std::span<const std::size_t> units);
  void arm_touch_watch();

  void plan(Backward& backward, const Graph& graph) const;
  void open(Backward& backward);
  void before_operation(Backward& backward, std::uint64_t number, std::uint64_t thread);
  void before_accumulation(Backward& backward, std::size_t unit);
  void before_foreign_accumulation(const c10::TensorImpl* tensor);
  void run_step(Backward& backward);
  void hold_for_backward(Backward& backward, std::size_t unit);
  void release_after_backward(Backward& backward, std::size_t unit);
  void prefetch_next(const Backward& backward);
  void reduce(std::size_t unit);
  void finish(Backward& backward);
  void publish_gradients();
  void release_idle_weights(bool may_carry);
  void leave_backward(Backward& backward);
  void abandon(Backward& backward) noexcept;
  void discard_gradients() noexcept;

  /// Autograd's threads call in as well as the user's.
  mutable std::recursive_mutex mutex_;
  std::vector<std::shared_ptr<UnitState>> units_;
  std::vector<Entry> entries_;
  Calls style_;
  bool retired_ = false;
  Context context_;
  Reducer reducer_{context_};
  UsageExchange usage_{context_};
  std::unordered_map<const c10::TensorImpl*, std::size_t> tensor_owners_;
  StorageOwners storage_owners_;
  bool any_gathered_ = false;
  TouchWatch touch_watch_;

  int pass_depth_ = 0;
  std::int64_t pass_number_ = 0;
  const char* pass_kind_ = "";
  /// The groups that have met at a barrier in this pass.
  std::vector<Group> pass_groups_;
  Marker post_optimizer_;
  /// The shards that have a new gradient. Their hooks may step an optimizer, so they run after the pass.
  std::vector<at::Tensor> hooks_due_;

  std::vector<Call> calls_;
  /// The units in the order in which this forward, and the last one, needed them.
  std::vector<std::size_t> order_;
  std::vector<std::size_t> last_order_;
  bool following_last_order_ = false;

  std::uint64_t ticks_ = 0;
  /// Oldest first. Autograd does not say when a graph dies, so the oldest are forgotten when there are too many.
  std::deque<std::shared_ptr<Recording>> recordings_;
  /// Of recomputations, which no backward needs after the current one.
  std::vector<std::shared_ptr<Recording>> recomputations_;
  /// Outermost first.
  std::vector<Backward*> backwards_;
  /// The units that were reduced in this backward, in order.
  std::vector<std::size_t> reduced_;
};

}  // namespace shoal::fsdp
