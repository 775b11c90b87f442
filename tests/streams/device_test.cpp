// The proofs elsewhere are worth only as much as the simulated device's eye for races, which these tests check.
#include "streams/device.hpp"

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/torch.h>

#include "support/ranks.hpp"

namespace shoal::sim {
namespace {

using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;

class SimulatedDevice : public testing::Test {
 protected:
  void TearDown() override { EXPECT_THAT(take_races(), IsEmpty()); }

  static at::Tensor ones() { return at::ones({8}, device()); }
  static at::Tensor pinned() { return at::ones({8}).pin_memory(); }
  static void expect_race(const std::string& words) { EXPECT_THAT(take_races(), Contains(HasSubstr(words))); }

  template <typename Function>
  void on_side(const Function& function) const {
    const c10::StreamGuard guard(side_);
    function();
  }
  /// A tensor of the main stream that the side stream is still reading.
  at::Tensor read_on_side() const {
    at::Tensor tensor = ones();
    wait_stream(side_, main_);
    on_side([&] { tensor.sum(); });
    return tensor;
  }

  const c10::Stream main_ = current_stream();
  const c10::Stream side_ = new_stream();
};

TEST_F(SimulatedDevice, ComputesAndDifferentiatesAsTheCpuDoes) {
  // In its own process, because one that has run autograd's device thread cannot fork ranks that do.
  test::run_processes(1, [](int) {
    const auto gradient = [](c10::Device where) {
      torch::manual_seed(0);
      torch::nn::Sequential model(torch::nn::Linear(5, 7), torch::nn::GELU(),
                                  torch::nn::LayerNorm(std::vector<long>{7}));
      model->to(where);
      model->forward(at::randn({3, 5}).to(where)).pow(3).mean().backward();
      return model->parameters().front().grad().cpu();
    };
    EXPECT_TRUE(at::allclose(gradient(device()), gradient(c10::kCPU), 1e-4, 1e-6));
    EXPECT_THAT(take_races(), IsEmpty());
  });
}

TEST_F(SimulatedDevice, FlagsAReadThatDoesNotWaitForTheWrite) {
  const at::Tensor tensor = ones();
  on_side([&] { tensor.sum(); });
  expect_race("reads the result of aten::fill_ on stream 0");
}

TEST_F(SimulatedDevice, FlagsAWriteThatDoesNotWaitForTheWrite) {
  const at::Tensor tensor = ones();
  on_side([&] { tensor.zero_(); });
  expect_race("overwrites the result of");
}

TEST_F(SimulatedDevice, FlagsAWriteThatDoesNotWaitForARead) {
  const at::Tensor tensor = read_on_side();
  tensor.sum();
  EXPECT_THAT(Locked()->take_races(), IsEmpty());
  tensor.zero_();
  expect_race("overwrites an input of aten::sum");
}

TEST_F(SimulatedDevice, TellsPartsOfOneBlockApart) {
  const at::Tensor tensor = ones();
  wait_stream(side_, main_);
  tensor.narrow(0, 0, 4).zero_();
  on_side([&] { tensor.narrow(0, 4, 4).zero_(); });
  EXPECT_THAT(Locked()->take_races(), IsEmpty());
  on_side([&] { tensor.narrow(0, 3, 1).zero_(); });
  expect_race("overwrites the result of");
}

TEST_F(SimulatedDevice, AnEventOrdersOnlyWhatCameBeforeIt) {
  const at::Tensor early = ones();
  c10::Event event(device().type());
  event.record(main_);
  const at::Tensor late = ones();
  event.block(side_);
  on_side([&] { early.sum(); });
  EXPECT_THAT(Locked()->take_races(), IsEmpty());
  on_side([&] { late.sum(); });
  expect_race("reads the result of");
}

TEST_F(SimulatedDevice, OrderPassesThroughOtherStreamsAndThroughTheHost) {
  const at::Tensor tensor = ones();
  const c10::Stream between = new_stream();
  wait_stream(between, main_);
  wait_stream(side_, between);
  on_side([&] { EXPECT_EQ(tensor.sum().item<float>(), 8); });
  tensor.zero_();
}

TEST_F(SimulatedDevice, ReusesAFreedBlockAtOnceButOnlyOnItsStream) {
  const auto address = [] { return at::empty({7777}, device()).data_ptr(); };
  const void* freed = address();
  EXPECT_EQ(address(), freed);
  on_side([&] { EXPECT_NE(address(), freed); });
}

TEST_F(SimulatedDevice, FlagsReuseOfABlockThatAnotherStreamStillReads) {
  read_on_side();
  ones();
  expect_race("reuses a block that is still in use by aten::sum");
}

TEST_F(SimulatedDevice, FlagsThatReuseWhateverTheSizes) {
  read_on_side();
  at::ones({5000}, device());
  expect_race("reuses a block");
}

TEST_F(SimulatedDevice, FlagsAFreshBlockUsedOnAnotherStreamWithoutAWait) {
  ones();
  const at::Tensor fresh = at::empty({8}, device());
  on_side([&] { fresh.zero_(); });
  expect_race("reuses a block");
}

TEST_F(SimulatedDevice, AWaitBeforeTheFreeMakesReuseSafe) {
  at::Tensor held = read_on_side();
  wait_stream(main_, side_);
  held.reset();
  ones();
}

TEST_F(SimulatedDevice, ARecordedStreamKeepsABlockUntilTheHostSeesItFinish) {
  const std::size_t before = bytes_in_use();
  read_on_side().record_stream(side_);
  ones();
  EXPECT_GT(bytes_in_use(), before);
  side_.synchronize();
  EXPECT_EQ(bytes_in_use(), before);
}

TEST_F(SimulatedDevice, ACopyToTheHostArrivesOnlyWhenTheHostWaits) {
  const at::Tensor host = pinned();
  host.copy_(ones() * 2, /*non_blocking=*/true);
  EXPECT_TRUE(host.isnan().all().item<bool>());
  main_.synchronize();
  EXPECT_TRUE(host.eq(2).all().item<bool>());
}

TEST_F(SimulatedDevice, FlagsAHostWriteUnderACopyToTheDevice) {
  const at::Tensor host = pinned();
  ones().copy_(host, /*non_blocking=*/true);
  host.zero_();
  expect_race("the host writes pinned memory under a copy to the device");
}

TEST_F(SimulatedDevice, FlagsUnorderedCopiesThroughOnePinnedBuffer) {
  const at::Tensor host = pinned();
  host.copy_(ones(), /*non_blocking=*/true);
  on_side([&] { host.to(device(), /*non_blocking=*/true); });
  expect_race("reads the result of a copy to the host");
}

TEST_F(SimulatedDevice, OnlyPollingFindsAnEventFinished) {
  ones();
  c10::Event event(device().type());
  event.record(main_);
  {
    const Stall stall;
    for (int i = 0; i < 3; ++i) EXPECT_FALSE(event.query());
  }
  EXPECT_FALSE(event.query());
  EXPECT_TRUE(event.query());
}

}  // namespace
}  // namespace shoal::sim
