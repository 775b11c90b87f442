// Settings, custom communication, and what the engine reports.
#include <ATen/record_function.h>

#include <chrono>
#include <cmath>
#include <set>
#include <thread>
#include <utility>

#include "fsdp/trial.hpp"

namespace shoal::test {
namespace {

const NetMaker kSixBlocks = [] { return make_stack(6); };

ShardOptions changing(const std::string& unit, const std::function<void(UnitOptions&)>& change) {
  return {.units = of_type<Block>(), .configure = [=](const std::string& name, UnitOptions& settings) {
            if (name == unit) change(settings);
          }};
}

/// Does any of the three collectives, told apart by their sizes, and counts its calls.
class Counting final : public CustomCollective {
 public:
  explicit Counting(std::string name) : name_(std::move(name)) {}

  std::string name() const override { return name_; }
  at::Tensor allocate(std::int64_t numel, c10::ScalarType dtype, c10::Device device) override {
    ++allocations;
    return torch::full({numel}, std::nan(""), torch::dtype(dtype).device(device));
  }
  c10::intrusive_ptr<c10d::Work> run(const at::Tensor& output, const at::Tensor& input, const Group& group) override {
    ++calls;
    const at::Tensor all = group.all_gather(input);
    if (output.numel() > input.numel()) output.copy_(all.flatten());
    if (output.numel() < input.numel()) output.copy_(all.sum(0).chunk(group.size())[group.rank()]);
    if (output.numel() == input.numel()) output.copy_(all.sum(0));
    return nullptr;
  }

  int allocations = 0;
  int calls = 0;

 private:
  std::string name_;
};

TEST(Settings, LimitAndLayoutMustBeEqualAcrossUnits) {
  run_ranks(2, [](const Group& world) {
    const auto net = make_stack();
    expect_error(
        [&] { fully_shard(net, world, changing("block1", [](UnitOptions& unit) { unit.limit_all_gathers = false; })); },
        {"limit_all_gathers", "true in the root unit", "false in unit 'block1'"});
    expect_error(
        [&] { fully_shard(net, world, changing("block2", [](UnitOptions& unit) { unit.use_orig_params = false; })); },
        {"use_orig_params", "true in the root unit", "false in unit 'block2'"});
    // The refusals left the model whole.
    EXPECT_TRUE(net->forward(batch_of(0, 0)).isfinite().all().item<bool>());
  });
}

TEST(Settings, PrefetchMayDifferAcrossUnits) {
  run_ranks(2, [](const Group& world) {
    const auto prefetches_per_step = [&](const std::function<void(UnitOptions&)>& change) {
      Trial trial(world, Mode::Gathered, kSixBlocks, changing("block2", change));
      trial.train(1);
      const std::int64_t before = trial.model.counters().prefetches;
      trial.train(1);
      return trial.model.counters().prefetches - before;
    };
    EXPECT_EQ(prefetches_per_step([](UnitOptions&) {}), 12);
    EXPECT_EQ(prefetches_per_step([](UnitOptions& unit) { unit.forward_prefetch = false; }), 11);
    EXPECT_EQ(prefetches_per_step([](UnitOptions& unit) { unit.backward_prefetch = BackwardPrefetch::None; }), 11);
    EXPECT_EQ(prefetches_per_step([](UnitOptions& unit) { unit.backward_prefetch = BackwardPrefetch::Post; }), 12);
  });
}

TEST(Settings, BadOnesAreRefused) {
  run_ranks(2, [](const Group& world) {
    const auto net = make_stack();
    const auto refused = [&](const ShardOptions& options, const std::string& word) {
      expect_error([&] { fully_shard(net, world, options); }, {word});
    };
    refused({.by_hand = {{"block9"}}}, "'block9'");
    refused({.by_hand = {{"block0"}, {"block0"}}}, "two units");
    refused({.settings = {.shard_size = 3}}, "shard_size is 3");
    refused({.settings = {.reshard_size = -1}}, "reshard_size is -1");
    refused({.settings = {.mixed_precision = {.param_dtype = torch::kInt}}}, "floating");
    refused({.ignored = {torch::ones({1})}}, "not a parameter");
    const auto model = fully_shard(net, world);
    refused({}, "sharded already");
    expect_error([&] { model.controls("block0"); }, {"no unit named 'block0'"});
  });
}

TEST(Counters, UnitsPresentStayWithinTheLimitAndSteadyStepsAllocateNothing) {
  run_ranks(2, [](const Group& world) {
    for (const Mode mode : {Mode::Gathered, Mode::Plain, Mode::Shared, Mode::Replicated}) {
      Trial trial(world, mode, kSixBlocks);
      trial.train(2);
      const Counters warm = trial.model.counters();
      trial.train(3);
      const Counters steady = trial.model.counters();
      EXPECT_GT(warm.buffers_allocated, 0);
      EXPECT_EQ(steady.buffers_allocated, warm.buffers_allocated) << to_string(mode);
      // The root, the block that runs, and the next.
      EXPECT_EQ(steady.max_units_present, mode == Mode::Gathered || mode == Mode::Plain ? 3 : 0);
    }
    for (const bool limit : {true, false}) {
      Trial trial(world, Mode::Plain, kSixBlocks,
                  {.units = of_type<Block>(), .settings = {.limit_all_gathers = limit}});
      trial.model.set_forward_prefetch("block0", {"block1", "block2", "block3", "block4", "block5"});
      trial.model.set_backward_prefetch("block5", {"block4", "block3", "block2"});
      trial.train(2);
      EXPECT_EQ(trial.model.counters().max_gathers_in_flight, limit ? 2 : 5);
      EXPECT_EQ(trial.model.counters().max_units_present, limit ? 4 : 7);
    }
  });
}

TEST(CustomCommunication, IsCalledHoweverWeightsArePresent) {
  run_ranks(4, [](const Group& world) {
    for (const Mode mode : {Mode::Shared, Mode::Gathered, Mode::Plain}) {
      Trial trial(world, mode, kSixBlocks, {.units = of_type<Block>(), .settings = {.shard_size = 2}});
      trial.train(1);
      const auto gather = std::make_shared<Counting>("gather");
      const auto scatter = std::make_shared<Counting>("scatter");
      const auto sum = std::make_shared<Counting>("sum");
      trial.model.controls("block1").set_custom_all_gather(gather);
      trial.model.controls("block2").set_custom_reduce_scatter(scatter);
      trial.model.controls("block3").set_custom_all_reduce(sum);
      trial.train(2);
      EXPECT_EQ(std::pair(gather->calls, gather->allocations), std::pair(4, 4));
      EXPECT_EQ(std::pair(scatter->calls, scatter->allocations), std::pair(2, 4));
      EXPECT_EQ(std::pair(sum->calls, sum->allocations), std::pair(2, 2));
    }
  });
}

TEST(CustomCommunication, MayFollowTheGroupsAllocatorButNotPrecedeIt) {
  run_ranks(2, [](const Group& world) {
    Trial trial(world, Mode::Gathered, kSixBlocks);
    for (const std::string& unit : trial.model.unit_names()) {
      trial.model.controls(unit).set_allocate_memory_from_process_group_for_comm(true);
    }
    trial.train(1);
    UnitControls& gathering = trial.model.controls("block0");
    UnitControls& reducing = trial.model.controls("block1");
    const auto gather = std::make_shared<Counting>("my gather");
    const auto scatter = std::make_shared<Counting>("my scatter");
    gathering.set_custom_all_gather(gather);
    reducing.set_custom_reduce_scatter(scatter);
    for (const bool enable : {true, false}) {
      expect_error([&] { gathering.set_allocate_memory_from_process_group_for_comm(enable); },
                   {"all-gather 'my gather'"});
      expect_error([&] { reducing.set_allocate_memory_from_process_group_for_comm(enable); },
                   {"reduce-scatter 'my scatter'"});
    }
    EXPECT_TRUE(gathering.allocates_from_group() && reducing.allocates_from_group());
    trial.train(1);
    EXPECT_EQ(gather->calls, 2);
    EXPECT_EQ(scatter->calls, 1);
  });
}

TEST(CustomCommunication, HookAndDivideFactorChangeTheGradient) {
  in_each_mode(2, [](const Group& world, Mode mode) {
    Trial trial(world, mode, kSixBlocks);
    trial.model.controls("block0").all_reduce_hook = [](const at::Tensor& reduced) { reduced.mul_(3); };
    trial.model.controls("block1").gradient_divide_factor = 8;
    trial.compute_gradients();
    for (const auto& parameter : trial.reference->named_parameters()) {
      if (parameter.key().starts_with("block0")) parameter->grad().mul_(3);
      if (parameter.key().starts_with("block1")) parameter->grad().div_(4);
    }
    trial.expect_same_gradients();
  });
}

TEST(Reports, ProfilerSeesEachUnitAndTheSummaryTellsWhoWaited) {
  run_ranks(2, [](const Group& world) {
    static std::set<std::string> ranges;
    const auto note = [](const at::RecordFunction& range) -> std::unique_ptr<at::ObserverContext> {
      const std::string name = range.name();
      ranges.insert(name.substr(0, name.find(" #")));
      return nullptr;
    };
    at::addThreadLocalCallback(at::RecordFunctionCallback(note).scopes({at::RecordScope::USER_SCOPE}));
    Trial trial(world, Mode::Plain, kSixBlocks);
    trial.train(1);
    for (const char* name :
         {"shoal:gather unit 'block3'", "shoal:wait to gather unit 'block3'", "shoal:reduce unit 'block3'"}) {
      EXPECT_TRUE(ranges.contains(name)) << name;
    }
    EXPECT_EQ(trial.model.time_summary().passes, 2);

    constexpr std::chrono::duration<double> pause(0.5);
    world.barrier();
    trial.model.run([&](const Net& net) {
      if (world.rank() == 1) std::this_thread::sleep_for(pause);
      net.forward(batch_of(0, 0));
    });
    const TimeSummary summary = trial.model.time_summary();
    EXPECT_GT(world.rank() == 1 ? summary.compute : summary.waiting, pause.count() / 2);
    EXPECT_GT(summary.communication, 0);
  });
}

}  // namespace
}  // namespace shoal::test
