#pragma once

#include <c10/core/Device.h>

#include <functional>
#include <string>
#include <vector>

#include "shoal/backend/group.hpp"
#include "shoal/fsdp/options.hpp"
#include "shoal/fsdp/sharded_model.hpp"

namespace shoal::test {

/// A way to train a small model for a few steps.
struct Training {
  std::string name;
  int ranks = 2;
  UnitOptions settings;
  int micro_batches = 1;
  /// Called before each micro-batch, with whether it is the step's last. It must not change the result.
  std::function<void(const ShardedModel&, bool last)> prepare;
  bool clip = false;
  bool steps_in_backward = false;
  bool keep_gradient_memory = false;
  bool freeze_a_block = false;
  bool skip_a_layer = false;
  /// The loss also uses the shards themselves, so autograd adds to gradients that the engine is reducing into.
  bool penalize_shards = false;
  /// Each step also evaluates, once in full and once stopping early, and has a forward and a backward that throw.
  bool interruptions = false;
};

/// Between them, these take every path on which the engine orders streams.
std::vector<Training> all_trainings();

/// Trains on `device`, and expects the losses and weights of one process that trains there on all ranks' batches.
/// The loop never makes the host wait for the device, which would hide a missing wait of the engine's.
void expect_to_match_one_process(const Group& world, c10::Device device, const Training& training);

}  // namespace shoal::test
