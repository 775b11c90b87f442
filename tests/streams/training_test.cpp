#include "streams/training.hpp"

#include <c10/core/StreamGuard.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/torch.h>

#include "shoal/fsdp/fully_shard.hpp"
#include "streams/bare_backend.hpp"
#include "streams/device.hpp"
#include "support/ranks.hpp"

namespace shoal::test {

void PrintTo(const Training& training, std::ostream* stream) { *stream << training.name; }

namespace {

TEST(Engine, TheLimitOnGathersKeepsTheHostFromRunningAhead) {
  run_ranks(2, [](const Group& world) {
    for (const bool limit : {false, true}) {
      torch::nn::Sequential layers;
      for (int i = 0; i < 6; ++i) layers->push_back(torch::nn::Linear(4, 4));
      const UnitOptions settings{.device = sim::device(), .limit_all_gathers = limit};
      const auto model =
          fully_shard(layers, sim::bare_group(world), {.units = of_type<torch::nn::Linear>(), .settings = settings});
      const at::Tensor input = at::ones({4}, sim::device());
      const sim::Clock before_forward = sim::Locked()->mark(sim::current_stream().id());
      model.forward(input);
      EXPECT_EQ(sim::Locked()->finished(before_forward), limit);
    }
  });
}

TEST(Engine, StepsInBackwardOnTheCpu) {
  run_ranks(3, [](const Group& world) {
    for (const bool shared : {true, false}) {
      const Training training{.settings = {.shared_weights = shared}, .steps_in_backward = true};
      expect_to_match_one_process(world, c10::kCPU, training);
    }
  });
}

class Trains : public testing::TestWithParam<Training> {
 protected:
  static void check(const Group& world) {
    SCOPED_TRACE("over the backend " + world.backend()->getBackendName());
    expect_to_match_one_process(world, sim::device(), GetParam());
    EXPECT_THAT(sim::take_races(), testing::IsEmpty());
  }
};

TEST_P(Trains, AsOneProcessWithNoRace) {
  run_ranks(GetParam().ranks, [](const Group& world) {
    check(world);
    // Nothing may count on the default stream, or on a backend's care.
    const c10::StreamGuard guard(sim::new_stream());
    check(sim::bare_group(world));
  });
}

INSTANTIATE_TEST_SUITE_P(Engine, Trains, testing::ValuesIn(all_trainings()), testing::PrintToStringParamName());

}  // namespace
}  // namespace shoal::test
