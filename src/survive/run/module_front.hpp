#pragma once

#include <torch/optim/schedulers/lr_scheduler.h>

#include <functional>
#include <map>
#include <string>
#include <utility>

#include "shoal/survive/survive.hpp"
#include "survive/run/front.hpp"

namespace shoal::survival {

/// A run's way to the objects of a program in C++.
class ModuleFront final : public Front {
 public:
  ModuleFront(ShardedModel model, Optimizers optimizers, torch::optim::LRScheduler* scheduler,
              std::map<std::string, Stateful> objects);

  Extra extra;
  /// What step() makes it.
  Extra next_extra;
  /// It is told whether the forward trains.
  std::function<void(bool)> before_forward;

  Snapshot describe() override { return {describe_for_save(false, true)}; }
  checkpoint::JobState describe_for_save(bool trainable_only, bool is_after_turn) override;
  checkpoint::LoadSteps steps_to_load() override;
  void reinstall(bool with_objects) override;
  void forget_load() override { loaded_.clear(); }
  Settings settings() override;
  std::optional<std::int64_t> step_in_extra() override;
  Gradients gradients() override;
  void set_gradients(const Gradients& gradients) override;
  bool has_unsynced_gradients() override { return model_.has_unsynced_gradients(); }
  checkpoint::Documents positions(bool all) override;
  void set_positions(const checkpoint::Documents& positions) override;
  void step() override;
  std::int64_t count_steps() override;
  void report_forwards(bool reports) override;

 private:
  /// The names of the parameters in a group of an optimizer, by "<optimizer> <group>".
  Extra groups() const;
  /// What no state dict holds: the scheduler's count, the flags, the groups and their rates.
  Extra own_values() const;
  std::string modes() const;
  /// Those of `extra` and the objects.
  checkpoint::Documents own_documents() const;
  bool restore_groups(const Extra& values) const;

  ShardedModel model_;
  Optimizers optimizers_;
  torch::optim::LRScheduler* scheduler_;
  std::map<std::string, Stateful> objects_;
  Extra first_values_;
  checkpoint::Documents loaded_;
  /// For each module, the model first, '1' if it was in training mode at the last step.
  std::string modes_;
};

}  // namespace shoal::survival
