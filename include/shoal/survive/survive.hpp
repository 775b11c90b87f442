#pragma once

#include <torch/optim/optimizer.h>
#include <torch/optim/schedulers/lr_scheduler.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <iterator>
#include <map>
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

/// More state for a run to keep, such as a loader's position.
struct Stateful {
  /// For an object with `Extra state_dict()` and `load_state_dict(const Extra&)`. It must outlive the run.
  template <class Object>
  static Stateful of(Object& object) {
    return {[&] { return object.state_dict(); }, [&](const Extra& state) { object.load_state_dict(state); }};
  }

  std::function<Extra()> state_dict;
  std::function<void(const Extra&)> load_state_dict;
};

struct ProtectOptions {
  /// Where Run::save writes. The newest checkpoint there is loaded if memory has nothing as new.
  std::filesystem::path folder;
  /// Above 0, every rank sends its state to another host once in this many steps.
  int redundancy = 0;
  /// What a recovery finds the run's state in memory by. The default is the folder.
  std::optional<std::string> name;
  std::map<std::string, Stateful> state;
};

/// A model and its optimizers, whose last whole step outlives any process. All ranks make the same calls.
class Run {
  struct State;

 public:
  /// What steps() returns, for one range-for.
  class Turns {
   public:
    struct Iterator {
      Turns* turns;
      std::int64_t operator*() const { return turns->step_.value(); }
      void operator++() const { turns->advance(); }
      bool operator==(std::default_sentinel_t /*end*/) const { return !turns->step_; }
    };

    ~Turns();
    Turns(const Turns&) = delete;
    Turns& operator=(const Turns&) = delete;
    Iterator begin();
    static std::default_sentinel_t end() { return {}; }

   private:
    friend class Run;
    Turns(std::shared_ptr<State> state, std::int64_t limit) : state_(std::move(state)), limit_(limit) {}
    void advance();

    std::shared_ptr<State> state_;
    std::int64_t limit_;
    std::int64_t loop_ = 0;
    std::optional<std::int64_t> step_;
  };

  /// Yields steps_done(), up to `limit`. After a fault all ranks have made a whole turn of the loop, or none of it.
  Turns steps(std::int64_t limit) { return {state_, limit}; }
  /// Steps the optimizers and the scheduler and clears the gradients. Outside steps() it also counts a step.
  void step();
  /// It also replaces extra().
  void step(const Extra& extra);
  std::int64_t steps_done() const;
  /// What the last whole step was given. A turn may change it.
  Extra& extra() const;

  /// Add a checkpoint to the folder: inside a turn as that ends, and otherwise of the last step, before the next
  /// forward.
  void save(const SaveOptions& options = {}) const;
  PendingSave async_save(const SaveOptions& options = {}) const;

 private:
  explicit Run(std::shared_ptr<State> state) : state_(std::move(state)) {}
  friend Run protect(const ShardedModel&, const Optimizers&, torch::optim::LRScheduler*, const ProtectOptions&);

  std::shared_ptr<State> state_;
};

/// Restores the last whole step, if there is one, and ends any earlier run. The optimizers and the scheduler must
/// outlive the result.
Run protect(const ShardedModel& model, const Optimizers& optimizers, torch::optim::LRScheduler* scheduler = nullptr,
            const ProtectOptions& options = {});

}  // namespace shoal
