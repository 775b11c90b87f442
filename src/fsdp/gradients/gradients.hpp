#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <vector>

#include "shoal/fsdp/statistics.hpp"

namespace shoal::fsdp {

struct UnitState;

/// A unit's gradients on their way from autograd to the shards. Reducer moves them between ranks.
class Gradients {
 public:
  explicit Gradients(UnitState& unit);

  /// Whole gradients may be waiting on some rank.
  bool unreduced = false;
  /// For each piece, a block that has been scattered but not yet summed over the replicas.
  std::vector<at::Tensor> partial;

  bool has_partial() const;
  bool trainable(std::size_t piece) const;
  c10::ScalarType reduce_dtype(std::size_t segment) const;

  /// Adds what autograd left on the whole parameters to what earlier backwards left, for a later reduction.
  void set_aside();
  bool has_set_aside() const { return has_set_aside_; }
  /// Hands over this rank's whole gradients, one for each parameter: dense, or undefined if it had none.
  std::vector<at::Tensor> take_whole();

  struct Target {
    at::Tensor local;
    /// It holds a gradient already.
    bool accumulate = false;
  };
  /// Where the piece's reduced gradient goes.
  Target target(std::size_t piece, Counters& counters);
  /// Whether this rank had a gradient for the piece since the last publish.
  bool used(std::size_t piece) const { return slots_[piece].used; }
  /// Makes the target, if there is one, the shard's grad, unless no rank used the piece. Returns whether it did.
  bool publish(std::size_t piece, bool used_by_any_rank);
  /// Between backwards, throws if one ran without the engine's knowledge.
  void check_none_missed();
  /// Drops all that has not been published.
  void discard();

  /// Between backwards, gives the whole parameters grads that throw when read. An optimizer that was wrongly built
  /// on them would otherwise find none, and silently do nothing.
  void set_decoys();
  /// If the decoys were reset meanwhile, zero_grad was called on the whole parameters, and is applied to the shards.
  void clear_decoys();

 private:
  struct Slot {
    /// The engine's own buffer for the shard's gradient, and the adapter's wrapper around it.
    at::Tensor buffer;
    at::Tensor wrapped;
    /// The target of this backward, and whether it is `buffer`, still to be published.
    at::Tensor target;
    bool fresh = false;
    /// It has taken in the shard's earlier grad.
    bool absorbed = false;
    bool used = false;
  };

  void renew_buffer(std::size_t piece, Counters& counters);

  UnitState& unit_;
  std::vector<Slot> slots_;
  /// For each parameter.
  std::vector<at::Tensor> aside_;
  std::vector<at::Tensor> decoys_;
  bool has_set_aside_ = false;
  bool decoys_set_ = false;
};

}  // namespace shoal::fsdp
