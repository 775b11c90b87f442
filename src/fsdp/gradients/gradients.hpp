#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "shoal/fsdp/statistics.hpp"

namespace shoal::fsdp {

struct UnitState;

/// The last part of a reduced gradient's way. It may run the user's code, so it comes after the backward.
struct Delivery {
  at::Tensor shard;
  /// Undefined if it is in the shard's grad already.
  at::Tensor gradient;

  /// Does what autograd does for a leaf: runs the shard's hooks, and adds to its grad. Leaves `gradient` undefined.
  void accumulate();
  /// Runs the hooks that follow the accumulation.
  void announce() const;
};

/// A unit's gradients on their way from autograd to the shards. Reducer moves them between ranks.
class Gradients {
 public:
  explicit Gradients(UnitState& unit);
  UnitState& unit() const { return unit_; }

  /// Whole gradients may be waiting on some rank. They wait where autograd left them, on the whole parameters.
  bool unreduced = false;
  /// For each piece, a block that has been scattered but not yet summed over the replicas.
  std::vector<at::Tensor> partial;

  bool has_partial() const;
  /// Throws if this rank has a gradient that an optimizer's step would miss.
  void check_all_are_reduced() const;

  /// A backward starts. The pieces that are trainable now are reduced even if they are frozen before the sync. Throws
  /// if a failure has lost a part of the sum that it would add to.
  void expect();
  /// Whether the next reduction covers the piece. It is the same on all ranks.
  bool is_owed(std::size_t piece) const;

  /// Leaves the whole gradients for a later reduction, in a dtype in which they can be added to.
  void defer();
  bool has_deferred() const { return has_deferred_; }
  /// Whether there is anything for drop_unsynced() to do: on any rank, or on this one for a piece.
  bool has_unsynced() const;
  bool has_unsynced(std::size_t piece) const;
  /// Hands over this rank's whole gradients, one for each parameter: dense and in the layout's order, or undefined if
  /// it had none.
  std::vector<at::Tensor> take_whole();
  /// The same for one parameter, ahead of the rest.
  at::Tensor take_whole(std::size_t parameter);

  /// For a gradient that is wider than the `dtype` in which the ranks expect it: returns it rounded, and keeps the
  /// rest. Once all ranks know of that, they widen() the piece, and reduce it again.
  at::Tensor round(std::size_t parameter, const at::Tensor& gradient, c10::ScalarType dtype);
  bool has_rest(std::size_t piece) const;
  void widen(std::size_t piece) { slots_[piece].is_wide = true; }
  bool is_wide(std::size_t piece) const { return slots_[piece].is_wide; }

  struct Target {
    at::Tensor local;
    /// It holds a gradient already.
    bool accumulate = false;
  };
  /// Where the piece's reduced gradient goes.
  Target target(std::size_t piece, Counters& counters);
  /// Whether this rank had a gradient for the piece since the last publish.
  bool used(std::size_t piece) const { return slots_[piece].used; }
  void note_use(std::size_t piece) { slots_[piece].used = true; }
  /// Hands the target, if there is one, to the shard, unless no rank used the piece.
  std::optional<Delivery> publish(std::size_t piece, bool used_by_any_rank);
  void publish_zeros(std::size_t piece) const;
  /// The shard's grad as a plain tensor, if it has one.
  at::Tensor of_shard(std::size_t piece) const;
  /// Of microbatches. Each piece may be reduced once in it.
  void begin_round();

  /// Lets go of the buffers of the published gradients, so that each is freed with its grad. Otherwise they serve
  /// again.
  void disown_buffers();
  /// A forward begins. Does the same for those buffers on the CPU whose memory its activations can use.
  static void lend_buffers_to_heap(std::span<Gradients* const> all);
  /// Whether the shards have had gradients and now have none, as after an optimizer's step.
  bool are_spent() const;

  /// Whether a gradient of the parameter waits for a sync, or is in its shard.
  bool exists(std::size_t parameter) const;
  /// Sets the gradients of `parameters`, which all lie in `piece`, to none. In a flat shard, that may be zero.
  void clear(std::size_t piece, const std::vector<std::size_t>& parameters);
  /// The same for zero.
  void zero(std::size_t piece, const std::vector<std::size_t>& parameters);
  /// Does either to what waits for a sync, and leaves the shard's grad. Other ranks need not do the same.
  void drop_unsynced(std::size_t piece, const std::vector<std::size_t>& parameters, bool set_to_none);
  /// Bracket a time in which the whole parameters are given other data. What waits on them then takes its new dtype.
  void stash();
  void unstash();
  /// Drops all that has not been published.
  void discard();
  /// Before anything in a backward can fail.
  void note_waiting() { was_waiting_ = has_deferred_ || has_partial(); }
  /// After a backward that failed. What waited for a sync before it stays, unless `has_reduced`.
  void abandon(bool has_reduced);

 private:
  struct Slot {
    /// The engine's own buffer for the shard's gradient, and the adapter's wrapper around it.
    at::Tensor buffer;
    at::Tensor wrapped;
    /// The target of this backward: `buffer`, or the shard's grad.
    at::Tensor target;
    bool target_is_grad = false;
    bool used = false;
    bool expected = false;
    bool lent = false;
    bool is_wide = false;
    bool is_in_round = false;
    /// A failure has lost gradients that waited for a sync, and the user has not cleared the rest.
    bool is_lost = false;
  };

  std::size_t segment_of(std::size_t parameter) const;
  at::Tensor take_from_autograd(std::size_t parameter) const;
  void zero_parts(const at::Tensor& block, std::size_t piece, const std::vector<std::size_t>& parameters) const;
  void renew_buffer(std::size_t piece, Counters& counters);

  UnitState& unit_;
  std::vector<Slot> slots_;
  /// For each parameter.
  std::vector<at::Tensor> rests_;
  std::vector<at::Tensor> stash_;
  bool has_deferred_ = false;
  /// As this backward started.
  bool was_waiting_ = false;
  bool has_published_ = false;
};

}  // namespace shoal::fsdp
