#include <algorithm>
#include <iterator>
#include <numeric>
#include <optional>
#include <typeinfo>

#include "backend/recovery.hpp"
#include "checkpoint/nn/job.hpp"
#include "shoal/fsdp/adamw.hpp"
#include "shoal/survive/survive.hpp"
#include "survive/job/job.hpp"
#include "survive/run/protection.hpp"

namespace shoal {
namespace {

using survival::kRunName;

/// LibTorch's schedulers have no state dict. Their count, and the optimizer's rates, are all that the stock ones keep.
struct SchedulerCount : torch::optim::LRScheduler {
  static unsigned& of(torch::optim::LRScheduler& scheduler) { return scheduler.*(&SchedulerCount::step_count_); }
};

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
  ShardedModel model;
  Optimizers optimizers;
  torch::optim::LRScheduler* scheduler;
  survival::Protection protection;
  Extra extra;
  /// The parameters' versions as the last step left them.
  std::vector<std::int64_t> versions;

  bool defers() const {
    const auto is_fused = [](const torch::optim::Optimizer* each) {
      return typeid(*each) == typeid(AdamW) && fsdp::fits_fused_kernel(*each);
    };
    return model.device().is_cpu() && std::ranges::all_of(optimizers.all(), is_fused);
  }

  checkpoint::JobState describe() const {
    checkpoint::JobState state = checkpoint::describe_job(model, optimizers);
    state.documents[checkpoint::kExtraName] = checkpoint::encode_extra(extra);
    if (scheduler != nullptr) {
      state.documents[kRunName] = checkpoint::encode_extra({{"count", std::int64_t{SchedulerCount::of(*scheduler)}}});
    }
    return state;
  }

  survival::Settings settings() const {
    survival::Settings found = checkpoint::describe_settings(optimizers);
    if (scheduler != nullptr) std::erase_if(found, [](const auto& entry) { return entry.first.starts_with("lr of"); });
    return found;
  }

  std::vector<at::Tensor> written() const {
    std::vector<at::Tensor> found;
    const std::vector<at::Tensor> parameters = model.parameters();
    for (std::size_t index = 0; index < versions.size(); ++index) {
      if (parameters.at(index)._version() != versions[index]) found.push_back(parameters[index]);
    }
    return found;
  }

  void note_versions() {
    versions.clear();
    for (const at::Tensor& parameter : model.parameters()) versions.push_back(parameter._version());
  }

  std::function<void()> save(const SaveOptions& options, bool in_background) const {
    const auto to_save = [&] {
      checkpoint::JobState state = describe();
      if (options.trainable_only) checkpoint::leave_out_frozen(state, {});
      return state;
    };
    return protection.save(to_save, options.keep_last, in_background);
  }
};

Run protect(const ShardedModel& model, const Optimizers& optimizers, torch::optim::LRScheduler* scheduler,
            const ProtectOptions& options) {
  TORCH_CHECK_VALUE(!optimizers.all().empty(), "shoal::protect needs an optimizer.");
  const auto state =
      std::make_shared<Run::State>(Run::State{model, optimizers, scheduler, {own_group(model.world()), options}});
  checkpoint::Documents documents{{checkpoint::kExtraName, {}}, {kRunName, {}}};
  const survival::Settings given = state->settings();
  if (state->protection.restore(checkpoint::steps_to_load(model, optimizers, documents), state->defers())) {
    const auto read = [&](const char* name) {
      return documents.contains(name) ? checkpoint::decode_extra(documents.at(name)) : Extra();
    };
    state->extra = read(checkpoint::kExtraName);
    const auto number = [](const Extra& values, const char* key) {
      const auto found = values.find(key);
      return found != values.end() && found->second.isInt() ? std::optional(found->second.toInt()) : std::nullopt;
    };
    if (scheduler != nullptr) {
      const std::optional<std::int64_t> count = number(read(kRunName), "count");
      TORCH_CHECK_VALUE(count,
                        "The state that was restored has no scheduler of LibTorch's, but protect was given one.");
      SchedulerCount::of(*scheduler) = static_cast<unsigned>(*count);
    }
    state->protection.resume(number(state->extra, "step"), given, state->settings(),
                             [&] { return survival::Snapshot{.state = state->describe(), .defers = state->defers()}; });
    state->note_versions();
  }
  return Run(state);
}

void Run::step(const Extra& extra) {
  State& state = *state_;
  checkpoint::encode_extra(extra);  // What cannot be kept is refused before anything changes.
  const bool defers = state.defers();
  state.protection.step(defers, state.written(), [&] {
    survival::Snapshot snapshot{.defers = defers};
    for (torch::optim::Optimizer* optimizer : state.optimizers.all()) {
      if (defers) {
        std::ranges::move(fsdp::begin_step(*optimizer), std::back_inserter(snapshot.batches));
      } else {
        optimizer->step();
      }
    }
    if (state.scheduler != nullptr) state.scheduler->step();
    state.extra = extra;
    if (state.protection.is_recording()) snapshot.state = state.describe();
    return snapshot;
  });
  for (torch::optim::Optimizer* optimizer : state.optimizers.all()) optimizer->zero_grad();
  state.note_versions();
}

std::int64_t Run::steps_done() const { return state_->protection.steps_done(); }

const Extra& Run::extra() const { return state_->extra; }

void Run::save(const SaveOptions& options) const { state_->save(options, /*in_background=*/false); }

PendingSave Run::async_save(const SaveOptions& options) const {
  return PendingSave(state_->save(options, /*in_background=*/true));
}

}  // namespace shoal
