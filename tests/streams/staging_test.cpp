// Shoal's backend on device tensors. The reference is the same call on CPU tensors.
#include <c10/core/StreamGuard.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/torch.h>

#include <cstdlib>
#include <functional>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "shoal/backend/record_streams.hpp"
#include "streams/device.hpp"
#include "support/ranks.hpp"

namespace shoal::sim {
namespace {

using c10d::Backend;
using testing::HasSubstr;
using testing::IsEmpty;
using Handle = c10::intrusive_ptr<c10d::Work>;
using List = std::vector<at::Tensor>;

/// One form of a call between two ranks.
struct Form {
  std::string name;
  /// The lengths of its tensors. A call with no outputs works in place.
  std::vector<std::int64_t> outputs;
  std::vector<std::int64_t> inputs;
  std::function<Handle(Backend&, List& outputs, List& inputs, bool async)> issue;
  bool holds_when_blocking = false;
  bool always_async = false;
};

template <typename Options>
Options with_async(bool async) {
  Options options;
  options.asyncOp = async;
  return options;
}

/// For the forms whose list of lists is given by rank 0 alone.
std::vector<List> on_root(const Backend& backend, const List& list) {
  return backend.getRank() == 0 ? std::vector<List>{list} : std::vector<List>{};
}

std::vector<Form> all_forms() {
  using namespace c10d;
  std::vector<Form> forms;
  const auto add = [&](std::string name, std::vector<std::int64_t> outputs, std::vector<std::int64_t> inputs,
                       decltype(Form::issue) issue) {
    const bool holds = name.starts_with("all_gather") || name.starts_with("reduce_scatter");
    const bool async = name.starts_with("send");
    forms.push_back({std::move(name), std::move(outputs), std::move(inputs), std::move(issue), holds, async});
  };
  add("broadcast", {}, {6},
      [](Backend& b, List&, List& in, bool async) { return b.broadcast(in, with_async<BroadcastOptions>(async)); });
  add("all_reduce", {}, {6},
      [](Backend& b, List&, List& in, bool async) { return b.allreduce(in, with_async<AllreduceOptions>(async)); });
  add("all_reduce_coalesced", {}, {6, 3}, [](Backend& b, List&, List& in, bool async) {
    return b.allreduce_coalesced(in, with_async<AllreduceCoalescedOptions>(async));
  });
  add("reduce", {}, {6},
      [](Backend& b, List&, List& in, bool async) { return b.reduce(in, with_async<ReduceOptions>(async)); });
  add("all_gather", {3, 3}, {3}, [](Backend& b, List& out, List& in, bool async) {
    std::vector<List> lists{out};
    return b.allgather(lists, in, with_async<AllgatherOptions>(async));
  });
  add("all_gather_coalesced", {3, 2, 3, 2}, {3, 2}, [](Backend& b, List& out, List& in, bool async) {
    std::vector<List> lists{{out[0], out[1]}, {out[2], out[3]}};
    return b.allgather_coalesced(lists, in, with_async<AllgatherOptions>(async));
  });
  add("all_gather_single", {6}, {3}, [](Backend& b, List& out, List& in, bool async) {
    return b._allgather_base(out[0], in[0], with_async<AllgatherOptions>(async));
  });
  add("all_gather_single_coalesced", {6, 4}, {3, 2}, [](Backend& b, List& out, List& in, bool async) {
    return b.allgather_into_tensor_coalesced(out, in, with_async<AllgatherOptions>(async));
  });
  add("reduce_scatter", {3}, {3, 3}, [](Backend& b, List& out, List& in, bool async) {
    std::vector<List> lists{in};
    return b.reduce_scatter(out, lists, with_async<ReduceScatterOptions>(async));
  });
  add("reduce_scatter_single", {3}, {6}, [](Backend& b, List& out, List& in, bool async) {
    return b._reduce_scatter_base(out[0], in[0], with_async<ReduceScatterOptions>(async));
  });
  add("reduce_scatter_single_coalesced", {3, 2}, {6, 4}, [](Backend& b, List& out, List& in, bool async) {
    return b.reduce_scatter_tensor_coalesced(out, in, with_async<ReduceScatterOptions>(async));
  });
  add("gather", {3, 3}, {3}, [](Backend& b, List& out, List& in, bool async) {
    auto lists = on_root(b, out);
    return b.gather(lists, in, with_async<GatherOptions>(async));
  });
  add("scatter", {3}, {3, 3}, [](Backend& b, List& out, List& in, bool async) {
    auto lists = on_root(b, in);
    return b.scatter(out, lists, with_async<ScatterOptions>(async));
  });
  add("all_to_all", {3, 3}, {3, 3}, [](Backend& b, List& out, List& in, bool async) {
    return b.alltoall(out, in, with_async<AllToAllOptions>(async));
  });
  add("all_to_all_single", {6}, {6}, [](Backend& b, List& out, List& in, bool async) {
    std::vector<std::int64_t> even;
    return b.alltoall_base(out[0], in[0], even, even, with_async<AllToAllOptions>(async));
  });
  add("send_receive", {3}, {3},
      [](Backend& b, List& out, List& in, bool) { return b.getRank() == 0 ? b.send(in, 1, 7) : b.recv(out, 0, 7); });
  add("send_receive_from_any", {3}, {3}, [](Backend& b, List& out, List& in, bool) {
    return b.getRank() == 0 ? b.send(in, 1, 7) : b.recvAnysource(out, 7);
  });
  return forms;
}

/// Made by kernels on the current stream, with no wait by the host.
List numbered(const std::vector<std::int64_t>& lengths, int first, c10::Device where) {
  List list;
  for (const std::int64_t length : lengths) {
    list.push_back(at::arange(length, at::TensorOptions(at::kFloat).device(where)) + (first += 10));
  }
  return list;
}

/// Would overwrite any block that was freed too soon.
void reuse_free_memory() { at::zeros({1}, device()); }

/// Drops each tensor as early as a caller may, and returns the results, which are read with no wait by the host.
at::Tensor call_and_drop(const Group& world, const Form& form, bool async, c10::Device where) {
  List inputs = numbered(form.inputs, 100 * world.rank(), where);
  List outputs = numbered(form.outputs, -100, where);
  const List results = outputs.empty() ? inputs : outputs;
  Handle work;
  {
    std::optional<Stall> stall;
    if (async) stall.emplace();
    work = form.issue(*world.backend(), outputs, inputs, async);
    inputs.clear();
    reuse_free_memory();
  }
  work->wait();
  return at::cat(results);
}

void check_form(const Group& world, const Form& form, bool async, bool should_hold) {
  const at::Tensor expected = call_and_drop(world, form, async, c10::kCPU);
  const c10::StreamGuard guard(new_stream());
  const std::size_t recorded = Locked()->streams_recorded();
  const at::Tensor actual = call_and_drop(world, form, async, device());
  reuse_free_memory();
  EXPECT_EQ(Locked()->streams_recorded() == recorded, should_hold);
  EXPECT_TRUE(actual.cpu().equal(expected)) << actual.cpu() << expected;
  EXPECT_THAT(take_races(), IsEmpty());
}

void check_every_form(const Group& world, bool group_default) {
  for (const Form& form : all_forms()) {
    for (const std::optional<bool> choice : {std::optional<bool>(), std::optional(false), std::optional(true)}) {
      for (const bool async : {false, true}) {
        if (form.always_async && !async) continue;
        SCOPED_TRACE(c10::str(form.name, async ? ", async" : ", blocking", ", choice ", choice ? int{*choice} : -1));
        std::optional<AvoidRecordStreams> scope;
        if (choice) scope.emplace(*choice);
        check_form(world, form, async, choice.value_or(group_default || (form.holds_when_blocking && !async)));
      }
    }
  }
}

Handle start_all_reduce(const Group& world, const at::Tensor& tensor) {
  List list{tensor};
  return world.backend()->allreduce(list, with_async<c10d::AllreduceOptions>(true));
}

/// Gives `use` a tensor, and returns once the backend's threads have let go of it too.
void use_and_free(const std::function<void(const at::Tensor&)>& use) {
  at::Tensor tensor = at::ones({3}, device());
  const c10::Storage storage = tensor.storage();
  use(std::exchange(tensor, {}));
  for (int i = 0; i < 30000 && storage.use_count() > 1; ++i) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  ASSERT_EQ(storage.use_count(), 1);
}

bool group_holds(const Group& group) {
  const std::size_t recorded = Locked()->streams_recorded();
  group.all_reduce(at::ones({3}, device()));
  return Locked()->streams_recorded() == recorded;
}

TEST(Staging, EveryCallFollowsItsChoiceInAGroupThatRecords) {
  test::run_ranks(2, [](const Group& world) { check_every_form(world, false); },
                  {.init = {.avoid_record_streams = false}});
}

TEST(Staging, EveryCallFollowsItsChoiceInAGroupThatHolds) {
  test::run_ranks(2, [](const Group& world) { check_every_form(world, true); },
                  {.init = {.avoid_record_streams = true}});
}

TEST(Staging, TheEnvironmentSetsTheDefaultUnlessTheOptionDoes) {
  test::run_processes(1, [](int) {
    unsetenv("SHOAL_AVOID_RECORD_STREAMS");
    EXPECT_FALSE(group_holds(init()));
    setenv("SHOAL_AVOID_RECORD_STREAMS", "1", 1);
    EXPECT_TRUE(group_holds(init()));
    EXPECT_FALSE(group_holds(init({.avoid_record_streams = false})));
    setenv("SHOAL_AVOID_RECORD_STREAMS", "0", 1);
    EXPECT_FALSE(group_holds(init()));
    EXPECT_TRUE(group_holds(init({.avoid_record_streams = true}).split({0})));
    setenv("SHOAL_AVOID_RECORD_STREAMS", "perhaps", 1);
    EXPECT_THAT([] { init(); }, testing::ThrowsMessage<c10::ValueError>(HasSubstr("SHOAL_AVOID_RECORD_STREAMS")));
  });
}

TEST(Staging, HeldMemoryIsReusableAtOnceAndRecordedMemoryIsNot) {
  test::run_ranks(2, [](const Group& world) {
    for (const bool hold : {true, false}) {
      const AvoidRecordStreams scope(hold);
      const std::size_t before = bytes_in_use();
      use_and_free([&](const at::Tensor& tensor) { world.all_reduce(tensor); });
      EXPECT_EQ(bytes_in_use() == before, hold);
      EXPECT_THAT(take_races(), IsEmpty());
    }
  });
}

TEST(Staging, ACallThatNobodyWaitsForStillProtectsItsTensors) {
  test::run_ranks(2, [](const Group& world) {
    for (const bool hold : {true, false}) {
      const AvoidRecordStreams scope(hold);
      use_and_free([&](const at::Tensor& tensor) { start_all_reduce(world, tensor); });
      reuse_free_memory();
      EXPECT_THAT(take_races(), IsEmpty());
    }
  });
}

TEST(Staging, CallsOnTheCpuKeepTheirTurnBehindCallsOnTheDevice) {
  test::run_ranks(2, [](const Group& world) {
    const at::Tensor first = at::ones({3}, device());
    std::optional<Stall> stall;
    if (world.rank() == 0) stall.emplace();
    const Handle work = start_all_reduce(world, first);
    const std::jthread device_catches_up([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      stall.reset();
    });
    EXPECT_TRUE(world.all_reduce(at::ones({5})).equal(at::full({5}, 2.0)));
    work->wait();
    EXPECT_TRUE(first.cpu().equal(at::full({3}, 2.0)));
  });
}

TEST(Staging, ACallReadsTheResultsOfAnEarlierOneThatNobodyWaitedFor) {
  test::run_ranks(2, [](const Group& world) {
    const at::Tensor tensor = at::ones({4}, device());
    if (world.rank() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    start_all_reduce(world, tensor);
    start_all_reduce(world, tensor.narrow(0, 2, 2))->wait();
    EXPECT_TRUE(tensor.cpu().equal(at::tensor({2.0F, 2.0F, 4.0F, 4.0F})));
    EXPECT_THAT(take_races(), IsEmpty());
  });
}

TEST(Staging, AFutureOrdersItsCallbacksAndItsWaiterAfterTheResult) {
  test::run_ranks(2, [](const Group& world) {
    const at::Tensor tensor = at::ones({3}, device());
    const auto halve = [](c10::ivalue::Future& done) { return done.value().toTensorVector()[0].div_(2); };
    start_all_reduce(world, tensor)->getFuture()->then(halve, c10::TensorType::get())->waitAndThrow();
    EXPECT_TRUE(tensor.cpu().equal(at::ones({3})));
    EXPECT_THAT(take_races(), IsEmpty());
  });
}

TEST(Staging, TakesStridedEmptyAndInferenceTensors) {
  test::run_ranks(2, [](const Group& world) {
    const at::Tensor matrix = at::ones({3, 4}, device());
    world.all_reduce(matrix.select(1, 1));
    EXPECT_TRUE(matrix.cpu().equal(at::tensor({1.0F, 2.0F, 1.0F, 1.0F}).expand({3, 4})));
    world.all_reduce(at::ones({0}, device()));
    const c10::InferenceMode inference;
    EXPECT_EQ(world.all_reduce(at::ones({}, device())).item<float>(), 2);
    EXPECT_THAT(take_races(), IsEmpty());
  });
}

TEST(Staging, AStalledDeviceIsNamedOnEveryRank) {
  test::run_ranks(2, [](const Group& world) {
    world.barrier();
    std::optional<Stall> stall;
    c10d::AllreduceOptions options;
    if (world.rank() == 1) {
      stall.emplace();
      options.timeout = std::chrono::milliseconds(100);
    }
    List list{at::ones({3}, device())};
    EXPECT_THAT([&] { world.backend()->allreduce(list, options)->wait(); },
                testing::ThrowsMessage<c10::DistError>(testing::AllOf(HasSubstr("rank 1"), HasSubstr("sim:0"))));
  });
}

}  // namespace
}  // namespace shoal::sim
