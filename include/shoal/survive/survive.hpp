#pragma once

#include <torch/optim/optimizer.h>
#include <torch/optim/schedulers/lr_scheduler.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "shoal/checkpoint/checkpoint.hpp"
#include "shoal/fsdp/sharded_model.hpp"

/// Training that goes on after a process or a host is lost. See docs/survival.md.
namespace shoal {

struct SurviveOptions {
  /// Without a spare the others go on, as long as there are this many.
  int min_ranks = 1;
  /// The job keeps a multiple of this many ranks, and the rest end.
  int multiple_of = 1;
  /// The job ends when this many tries of one step have met a fault.
  int tries = 3;
};

/// Runs `train` on all ranks, and again on all after a fault. It must make its groups with shoal::init, and let
/// exceptions pass. One that is not the work of a fault is thrown on. Returns false, in a spare or a rank that the job
/// no longer needs, if this process has not seen `train` to its end. Throws c10::DistBackendError if the job cannot go
/// on.
bool survive(const std::function<void()>& train, const SurviveOptions& options = {});

struct ProtectOptions {
  /// Where Run::save writes. The newest checkpoint there is loaded if memory has nothing as new.
  std::filesystem::path folder;
  /// Above 0, every rank sends its state to another host once in this many steps.
  int redundancy = 0;
  /// What a recovery finds the run's state in memory by. The default is the folder.
  std::optional<std::string> name;
};

/// A model and its optimizers, whose last whole step outlives any process. All ranks make the same calls.
class Run {
 public:
  /// Steps the optimizers and the scheduler and clears the gradients. After a fault all ranks have done that, or none.
  void step(const Extra& extra = {});
  std::int64_t steps_done() const;
  /// What the last whole step was given.
  const Extra& extra() const;

  /// Adds a checkpoint of the last step to the folder. Call them before the next forward.
  void save(const SaveOptions& options = {}) const;
  PendingSave async_save(const SaveOptions& options = {}) const;

 private:
  struct State;
  explicit Run(std::shared_ptr<State> state) : state_(std::move(state)) {}
  friend Run protect(const ShardedModel&, const Optimizers&, torch::optim::LRScheduler*, const ProtectOptions&);

  std::shared_ptr<State> state_;
};

/// Restores the last whole step, if there is one, and ends any earlier run. The optimizers and the scheduler must
/// outlive the result.
Run protect(const ShardedModel& model, const Optimizers& optimizers, torch::optim::LRScheduler* scheduler = nullptr,
            const ProtectOptions& options = {});

}  // namespace shoal
