#include <ATen/ops/empty.h>

#include <memory>
#include <utility>

#include "streams/training.hpp"

namespace shoal::test {
namespace {

/// Sets one of every unit's controls: to false, or with `at_last` to whether the micro-batch is the step's last.
auto turn_off(bool UnitControls::*control, bool at_last) {
  return [=](const ShardedModel& model, bool last) {
    for (const std::string& unit : model.unit_names()) model.controls(unit).*control = at_last && last;
  };
}

auto turn_on(bool UnitControls::*control) {
  return [=](const ShardedModel& model, bool /*last*/) {
    for (const std::string& unit : model.unit_names()) model.controls(unit).*control = true;
  };
}

void prefetch_two_ahead(const ShardedModel& model, bool /*last*/) {
  model.set_forward_prefetch("block0", {"block1", "block2"});
  model.set_backward_prefetch("block3", {"block2", "block1"});
}

void let_three_reductions_run(const ShardedModel& model, bool /*last*/) {
  for (const std::string& unit : model.unit_names()) model.controls(unit).max_reductions_in_flight = 3;
}

void allocate_from_the_group(const ShardedModel& model, bool /*last*/) {
  for (const std::string& unit : model.unit_names())
    model.controls(unit).set_allocate_memory_from_process_group_for_comm(true);
}

void summon_and_write_back(const ShardedModel& model, bool /*last*/) {
  model.with_full_parameters([&] {
    for (const at::Tensor& parameter : model.module().parameters()) parameter.detach().mul_(1);
  });
}

/// Takes its buffers from the device's allocator, and leaves their protection to the engine.
class FreshBuffers final : public CustomCollective {
 public:
  explicit FreshBuffers(bool gathers) : gathers_(gathers) {}
  std::string name() const override { return "fresh buffers"; }
  at::Tensor allocate(std::int64_t numel, c10::ScalarType dtype, c10::Device device) override {
    return at::empty({numel}, at::TensorOptions(device).dtype(dtype));
  }
  c10::intrusive_ptr<c10d::Work> run(const at::Tensor& output, const at::Tensor& input, const Group& group) override {
    at::Tensor to = output;
    at::Tensor from = input;
    return gathers_ ? group.backend()->_allgather_base(to, from) : group.backend()->_reduce_scatter_base(to, from);
  }

 private:
  bool gathers_;
};

void use_custom_collectives(const ShardedModel& model, bool /*last*/) {
  for (const std::string& unit : model.unit_names()) {
    model.controls(unit).set_custom_all_gather(std::make_shared<FreshBuffers>(true));
    model.controls(unit).set_custom_reduce_scatter(std::make_shared<FreshBuffers>(false));
  }
}

std::vector<Training> base_trainings() {
  const auto no_sync = turn_off(&UnitControls::requires_gradient_sync, true);
  const auto no_all_reduce = turn_off(&UnitControls::requires_all_reduce, true);
  return {
      {.name = "Prefetch"},
      {.name = "OneRank", .ranks = 1},
      {.name = "NoPrefetch", .settings = {.forward_prefetch = false, .backward_prefetch = BackwardPrefetch::None}},
      {.name = "LatePrefetch", .settings = {.backward_prefetch = BackwardPrefetch::Post}},
      {.name = "ExplicitPrefetch", .prepare = prefetch_two_ahead},
      {.name = "ExplicitUnshard", .prepare = [](const ShardedModel& model, bool) { model.unshard(); }},
      {.name = "Summon", .prepare = summon_and_write_back},
      {.name = "CustomCollectives", .prepare = use_custom_collectives},
      {.name = "KeptWeights", .settings = {.reshard_after_forward = false}},
      {.name = "KeptStorage", .prepare = turn_on(&UnitControls::keep_unsharded_storage)},
      {.name = "CurrentStream", .prepare = turn_on(&UnitControls::unshard_in_current_stream), .interruptions = true},
      {.name = "GroupBuffers", .prepare = allocate_from_the_group},
      {.name = "StepsInBackward", .micro_batches = 2, .steps_in_backward = true, .skip_a_layer = true},
      {.name = "ThreeReductions", .prepare = let_three_reductions_run},
      {.name = "WrittenWeights", .settings = {.writes_weights = true}},
      {.name = "FlatShards", .settings = {.use_orig_params = false}, .keep_gradient_memory = true},
      {.name = "FrozenAndClipped", .clip = true, .freeze_a_block = true},
      {.name = "UnusedParameters", .skip_a_layer = true},
      {.name = "Interrupted", .keep_gradient_memory = true, .interruptions = true},
      {.name = "Accumulation", .micro_batches = 2},
      {.name = "AccumulationWithoutSync", .micro_batches = 3, .prepare = no_sync},
      {.name = "Replicated", .settings = {.shard_size = 1}},
      {.name = "Hybrid", .ranks = 4, .settings = {.shard_size = 2}},
      {.name = "HybridAccumulation",
       .ranks = 4,
       .settings = {.shard_size = 2},
       .micro_batches = 2,
       .prepare = no_all_reduce},
      {.name = "ReshardedToTwo", .ranks = 4, .settings = {.reshard_size = 2}},
  };
}

}  // namespace

std::vector<Training> all_trainings() {
  std::vector<Training> trainings;
  const auto add = [&](Training training, bool mixed, bool offload, bool limit) {
    if (mixed) training.settings.mixed_precision = {.param_dtype = at::kBFloat16, .reduce_dtype = at::kFloat};
    training.settings.offload = offload;
    training.settings.limit_all_gathers = limit;
    training.name += c10::str(mixed ? "Mixed" : "", offload ? "Offloaded" : "", limit ? "" : "Unlimited");
    trainings.push_back(std::move(training));
  };
  // The limit on gathers makes the host wait, which can stand in for a wait that is missing, so most runs lift it.
  for (const Training& training : base_trainings()) {
    add(training, /*mixed=*/false, /*offload=*/false, /*limit=*/false);
    add(training, /*mixed=*/true, /*offload=*/false, /*limit=*/false);
    add(training, /*mixed=*/false, /*offload=*/true, /*limit=*/false);
    add(training, /*mixed=*/true, /*offload=*/true, /*limit=*/true);
  }
  add({.name = "Prefetch"}, /*mixed=*/false, /*offload=*/false, /*limit=*/true);
  add({.name = "Penalized", .keep_gradient_memory = true, .penalize_shards = true}, /*mixed=*/false, /*offload=*/false,
      /*limit=*/false);
  return trainings;
}

}  // namespace shoal::test
