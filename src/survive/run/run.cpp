#include <numeric>

#include "backend/recovery.hpp"
#include "checkpoint/nn/job.hpp"
#include "shoal/survive/survive.hpp"
#include "survive/job/job.hpp"
#include "survive/run/loop.hpp"
#include "survive/run/module_front.hpp"

namespace shoal {
namespace {

c10::intrusive_ptr<c10d::Backend> own_group(const Group& world) {
  if (!backend::communicator_of(*world.backend())) {
    survival::Job::of_this_process().watch(world.backend());
    return world.size() == 1 ? nullptr : init().backend();
  }
  std::vector<int> all(world.size());
  std::iota(all.begin(), all.end(), 0);
  return world.split(all).backend();
}

}  // namespace

struct Run::State {
  State(const ShardedModel& model, const Optimizers& optimizers, torch::optim::LRScheduler* scheduler,
        const ProtectOptions& options)
      : front(model, optimizers, scheduler, options.state), loop(own_group(model.world()), options) {}

  survival::ModuleFront front;
  survival::Loop loop;
};

Run protect(const ShardedModel& model, const Optimizers& optimizers, torch::optim::LRScheduler* scheduler,
            const ProtectOptions& options) {
  const auto state = std::make_shared<Run::State>(model, optimizers, scheduler, options);
  state->front.before_forward = [weak = std::weak_ptr(state)](bool trains) {
    if (const auto living = weak.lock()) living->loop.before_forward(living->front, trains, {});
  };
  state->loop.start(state->front);
  return Run(state);
}

Run::Turns::~Turns() {
  if (step_) state_->loop.leave_loop(state_->front, loop_);
}

Run::Turns::Iterator Run::Turns::begin() {
  loop_ = state_->loop.begin_loop(state_->front, limit_);
  advance();
  return {this};
}

void Run::Turns::advance() {
  step_.reset();
  if (state_->loop.next_turn(state_->front, loop_)) step_ = state_->loop.steps_done();
}

void Run::step() { step(extra()); }

void Run::step(const Extra& extra) {
  checkpoint::encode_extra(extra);  // What cannot be kept is refused before anything changes.
  state_->front.next_extra = extra;
  state_->loop.step(state_->front);
}

std::int64_t Run::steps_done() const { return state_->loop.steps_done(); }

Extra& Run::extra() const { return state_->front.extra; }

void Run::save(const SaveOptions& options) const { state_->loop.save(state_->front, options, /*in_background=*/false); }

PendingSave Run::async_save(const SaveOptions& options) const {
  return PendingSave(state_->loop.save(state_->front, options, /*in_background=*/true));
}

}  // namespace shoal
