// Mismatches, stalls and aborts, with ranks as threads.

#include <array>
#include <barrier>
#include <set>

#include "job.hpp"

namespace shoal::comm::test {
namespace {

class Faults : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(Layouts, Faults, testing::Values("aaaa", "abcd", "aabc"),
                         [](const auto& info) { return info.param; });

struct Disagreement {
  std::function<Collective(float* data, bool odd)> call;
  std::vector<std::string> phrases;
};

std::vector<Disagreement> disagreements() {
  constexpr DataType kFloat = DataType::Float32;
  const auto blocks = [](float* data, std::size_t count) {
    return std::vector<Block>{{data, count}, {data + 100, count}, {data + 200, count}, {data + 300, count}};
  };
  return {
      {[](float* x, bool odd) {
         return AllReduce{x, x, odd ? 777U : 1234U};
       },
       {"count=777", "count=1234"}},
      {[](float* x, bool odd) {
         return AllReduce{x, x, odd ? 0U : 200'000U};
       },
       {"count=0", "count=200000"}},
      {[](float* x, bool odd) {
         return AllReduce{x, x, 2, odd ? DataType::Float16 : DataType::BFloat16};
       },
       {"=float16", "=bfloat16"}},
      {[](float* x, bool odd) {
         return AllReduce{x, x, 2, kFloat, {odd ? ReduceOp::Max : ReduceOp::Sum}};
       },
       {"MAX", "SUM"}},
      {[](float* x, bool odd) {
         return odd ? Collective(Broadcast{x, 9, kFloat, 0}) : AllReduce{x, x, 9};
       },
       {"broadcast(", "all_reduce("}},
      {[](float* x, bool odd) {
         return Broadcast{x, 100'000, kFloat, odd ? 1 : 0};
       },
       {"root=0", "root=1"}},
      {[=](float* x, bool odd) {
         return Gather{{x + 500, odd ? 7U : 9U}, blocks(x, 9), kFloat, 0};
       },
       {"count=7", "count=9"}},
      {[=](float* x, bool odd) {
         std::vector<Block> outputs = blocks(x, 5);
         outputs[odd ? 0 : 1].count = 6;
         return AllGatherList{{{x + 500, outputs, kFloat}}};
       },
       {"digest_of_sizes"}},
  };
}

TEST_P(Faults, AMismatchNamesTheMinorityAlikeOnAllRanksAndMovesNoData) {
  for (const Disagreement& disagreement : disagreements()) {
    std::array<std::string, 4> messages;
    run_job(GetParam(), [&](Communicator& group) {
      EXPECT_EQ(sum_of_ranks(group), 10);
      const std::vector<float> before(200'000, static_cast<float>(group.rank() + 1));
      std::vector<float> data = before;
      const auto error = error_of([&] { group.run(disagreement.call(data.data(), group.rank() == 3)); });
      expect_report(error, ErrorKind::Mismatch, {3}, disagreement.phrases);
      EXPECT_TRUE(data == before);
      expect_report(error_of([&] { group.start(Barrier{}).wait(); }), ErrorKind::Mismatch, {3});
      expect_report(group.error(), ErrorKind::Mismatch, {3});
      if (error) messages.at(group.rank()) = error->what();
      EXPECT_EQ(sum_of_ranks(*group.split({0, 1, 2, 3}), 100'000), 10);
    });
    EXPECT_EQ(std::set(messages.begin(), messages.end()).size(), 1) << messages[0];
  }
}

TEST_P(Faults, ATieNamesBothSidesAndShowsTheirLabels) {
  run_job(GetParam(), [](Communicator& group) {
    const auto error =
        error_of([&] { sum_of_ranks(group, 1, {.label = group.rank() % 2 == 0 ? "unit a" : "unit b"}); });
    expect_report(error, ErrorKind::Mismatch, {0, 1, 2, 3}, {"unit a", "unit b"});
  });
}

TEST_P(Faults, ALateMajorityStillDecidesAMismatch) {
  run_job(GetParam(), [](Communicator& group) {
    group.run(Barrier{});
    if (group.rank() >= 2) std::this_thread::sleep_for(900ms);
    expect_report(error_of([&] { sum_of_ranks(group, group.rank() == 0 ? 1 : 2); }), ErrorKind::Mismatch, {0});
  });
}

TEST_P(Faults, AStallWarnsOnceThenNamesTheRankThatNeverEntered) {
  std::atomic<int> warnings = 0;
  std::barrier reported(4);
  run_job(
      GetParam(),
      [&](Communicator& group) {
        sum_of_ranks(group, 3, {.label = "earlier"});
        if (group.rank() == 2) {
          reported.arrive_and_wait();
          // Until the report has reached it, its barrier can still succeed, since all others did enter.
          for (int tries = 0; !group.error() && tries < 30'000; ++tries) std::this_thread::sleep_for(1ms);
        }
        const auto error = error_of([&] { group.run(Barrier{}, {.timeout = 600ms}); });
        expect_report(error, ErrorKind::Timeout, {2}, {"never entered call 2", "its last call was call 1", "earlier"});
        if (group.rank() != 2) reported.arrive_and_wait();
      },
      {.warn = [&](const std::string& text) { warnings += text.starts_with("rank 0 is still waiting") ? 1 : 0; }});
  EXPECT_EQ(warnings, 1);
}

TEST_P(Faults, AStallIsTracedThroughOtherGroupsAndMessages) {
  for (const bool by_message : {false, true}) {
    std::barrier reported(2);
    run_job(GetParam(), [&](Communicator& world) {
      // Rank 0 waits for rank 1, which waits for rank 2 in another group, which waits for a message from rank 3.
      const int rank = world.rank();
      const auto first = rank <= 1 ? world.split({0, 1}, {.eager = true}) : nullptr;
      const auto second = rank == 1 || rank == 2 ? world.split({1, 2}, {.eager = true}) : nullptr;
      world.run(Barrier{});
      int token = 0;
      const auto error = error_of([&] {
        if (rank == 0 && by_message) first->receive({&token, 1}, DataType::Int32, 1, 0, {.timeout = 700ms}).wait();
        if (rank == 0) first->run(Barrier{}, {.timeout = 700ms});
      });
      if (rank == 0) expect_report(error, ErrorKind::Timeout, {3}, {"rank 1: is waiting for rank 2"});
      if (rank == 0 || rank == 3) reported.arrive_and_wait();
      if (rank == 3) world.send({&token, 1}, DataType::Int32, 2, 0).wait();
      if (rank == 2) world.receive({&token, 1}, DataType::Int32, 3, 0).wait();
      if (second) second->start(Barrier{}).wait();
    });
  }
}

TEST_P(Faults, AnotherGroupsTrafficDoesNotHideAFailure) {
  run_job(GetParam(), [](Communicator& world) {
    if (world.rank() % 2 == 1) {
      world.run(Barrier{});
      if (world.rank() == 1) std::this_thread::sleep_for(100ms), world.abort();
      return;
    }
    const auto pair = world.split({0, 2});
    int never = 0;
    const Request receive = world.receive({&never, 1}, DataType::Int32, 2 - world.rank(), 0);
    world.run(Barrier{});
    int done = 0;
    for (const auto end = std::chrono::steady_clock::now() + 30s; done != 1 && done != -1;) {
      done = std::chrono::steady_clock::now() > end ? -1 : static_cast<int>(receive.done());
      pair->run(AllReduce{&done, &done, 1, DataType::Int32, {ReduceOp::Min}});
    }
    EXPECT_EQ(done, 1);
  });
}

TEST_P(Faults, AnOldFailureIsNotBlamedForANewOne) {
  run_job(GetParam(), [](Communicator& world) {
    if (world.rank() == 3) return world.abort();
    expect_report(error_of([&] { world.run(Barrier{}); }), ErrorKind::Aborted, {3});
    const auto rest = world.split({0, 1, 2}, {.eager = true});
    if (world.rank() != 1) expect_report(error_of([&] { rest->run(Barrier{}); }), ErrorKind::PeerLost, {1});
  });
}

TEST_P(Faults, AbortEndsEveryBlockedCall) {
  run_job(GetParam(), [](Communicator& group) {
    group.run(Barrier{});
    int never = 0;
    const Request receive = group.receive({&never, 1}, DataType::Int32, kAnySource, 0);
    if (group.rank() == 1) {
      std::this_thread::sleep_for(50ms);
      group.abort("out of data");
    }
    expect_report(error_of([&] { group.run(Barrier{}); }), ErrorKind::Aborted, {1}, {"out of data"});
    expect_report(error_of([&] { receive.wait(); }), ErrorKind::Aborted, {1});
  });
}

TEST_P(Faults, AnInterruptEndsEachKindOfWait) {
  static thread_local bool interrupted = false;
  for (const int kind : {0, 1, 2}) {
    std::barrier reported(4);
    run_job(GetParam(),
            [&](Communicator& group) {
              group.run(Barrier{});
              interrupted = group.rank() == 0;
              if (group.rank() == 0) {
                const auto error = error_of([&] {
                  if (kind == 1) group.start(Barrier{}).wait();
                  if (kind == 2) group.start(Barrier{});
                  group.run(Barrier{});
                });
                expect_report(error, ErrorKind::Aborted, {0}, {"interrupted"});
              }
              reported.arrive_and_wait();
            },
            {.interrupted = [] { return interrupted; }});
  }
}

TEST_P(Faults, ARankThatLeavesEarlyIsNamedButOneThatIsDoneIsNot) {
  run_job(GetParam(), [](Communicator& group) {
    EXPECT_EQ(sum_of_ranks(group, 500'000), 10);
    if (group.rank() == 2) return;
    if (group.rank() != 3) {
      int token = 0;
      if (group.rank() == 0) std::this_thread::sleep_for(900ms);
      (group.rank() == 0 ? group.send({&token, 1}, DataType::Int32, 1, 0)
                         : group.receive({&token, 1}, DataType::Int32, 0, 0))
          .wait();
      EXPECT_FALSE(group.error());
    }
    group.split({0, 1, 3})->run(Barrier{});
    expect_report(error_of([&] { group.run(Barrier{}); }), ErrorKind::PeerLost, {2},
                  {"left the group without making call 2"});
  });
}

TEST(Interrupts, CannotIssueACallBehindTheOneThatTheyInterrupt) {
  static thread_local Communicator* current = nullptr;
  std::atomic<bool> refused = false;
  const auto handler = [&] {
    if (current == nullptr || refused) return false;
    EXPECT_THROW(current->run(Barrier{}), std::logic_error);
    EXPECT_THROW(current->start(Barrier{}), std::logic_error);
    refused = true;
    return false;
  };
  run_job("aa",
          [&](Communicator& group) {
            if (group.rank() == 0) current = &group;
            for (int tries = 0; group.rank() == 1 && !refused && tries < 30'000; ++tries)
              std::this_thread::sleep_for(1ms);
            EXPECT_EQ(sum_of_ranks(group), 3);
          },
          {.interrupted = handler});
  EXPECT_TRUE(refused);
}

TEST(PointToPointFaults, AreNamed) {
  for (const char* layout : {"aa", "ab"}) {
    run_job(layout, [](Communicator& world) {
      std::array<int, 3> data = {world.rank(), 0, 0};
      const auto mismatched = world.split({0, 1});
      const auto stalled = world.split({0, 1});
      auto deserted = world.split({0, 1});
      if (world.rank() == 0) {
        mismatched->send({data.data(), 2}, DataType::Int32, 1, 4).wait();
        deserted.reset();
      } else {
        expect_report(error_of([&] {
                        mismatched->receive({data.data(), 3}, DataType::Int32, 0, 4).wait();
                      }),
                      ErrorKind::Mismatch, {0, 1}, {"count=2", "count=3"});
        EXPECT_EQ(data[0], 1);
        expect_report(error_of([&] {
                        stalled->receive({data.data(), 3}, DataType::Int32, 0, 4, {.timeout = 50ms}).wait();
                      }),
                      ErrorKind::Timeout, {0}, {"tag=4"});
        expect_report(error_of([&] {
                        deserted->receive({data.data(), 3}, DataType::Int32, 0, 4).wait();
                      }),
                      ErrorKind::PeerLost, {0});
      }
      world.run(Barrier{});
    });
  }
}

}  // namespace
}  // namespace shoal::comm::test
