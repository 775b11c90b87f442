#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "fsdp/gradients/reducer.hpp"
#include "fsdp/gradients/usage_exchange.hpp"
#include "fsdp/schedule/pass.hpp"
#include "fsdp/schedule/unit_tree.hpp"

namespace shoal::fsdp {

/// Takes the gradients of one backward from all units' whole parameters to their shards.
class GradientFlow {
 public:
  GradientFlow(UnitTree& units, Context& context, Pass& pass) : units_(units), context_(context), pass_(pass) {}

  /// Marks the reductions between hosts that are too small for a call of their own. Comes after Gradients::expect.
  void join_small_reductions(std::vector<Step>& steps) const;
  /// Starts the unit's reduction, or sets its gradients aside if it does not sync them.
  void reduce(ScheduledUnit& unit, bool joins_next = false);
  /// Starts that of some pieces, whose gradients are complete, ahead of the rest.
  void reduce_early(ScheduledUnit& unit, std::span<const std::size_t> pieces);
  /// A loss may use a shard directly. Autograd then adds to the grad that a reduction may still be adding to.
  void before_accumulation_into(const c10::TensorImpl* tensor);
  /// A collective. Reduces what is left, and gives the shards their gradients.
  void publish();
  /// Drops every gradient that has not reached its shard.
  void discard() noexcept;

 private:
  void publish(const std::vector<Gradients*>& same_mesh);
  void start_due();
  void wait_for_reductions();

  UnitTree& units_;
  Context& context_;
  Pass& pass_;
  Reducer reducer_{context_};
  UsageExchange usage_{context_};
  /// The units that were reduced in this backward, in order.
  std::vector<ScheduledUnit*> reduced_;
  /// Those of them that wait to share a call with the next.
  std::vector<Reducer::Due> due_;
  /// For each unit, the pieces that have gone ahead of its next reduction.
  std::vector<std::vector<std::size_t>> early_{units_.size()};
};

}  // namespace shoal::fsdp
