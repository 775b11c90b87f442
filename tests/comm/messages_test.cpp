// How far a sender may run ahead, and when a message's time counts, with ranks as threads.

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <numeric>
#include <random>

#include "comm/net/messaging/frames.hpp"
#include "job.hpp"

namespace shoal::comm::test {
namespace {

class Messages : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(Layouts, Messages, testing::Values("aa", "ab"), [](const auto& info) { return info.param; });

Request send_bytes(Communicator& group, const std::vector<char>& data, int to, int tag) {
  return group.send({data.data(), data.size()}, DataType::Byte, to, tag);
}

Request receive_bytes(Communicator& group, std::vector<char>& data, int from, int tag) {
  return group.receive({data.data(), data.size()}, DataType::Byte, from, tag);
}

TEST_P(Messages, ASenderIsHeldBackAndOtherTagsStillPass) {
  for (const std::size_t bytes : {std::size_t{1000}, std::size_t{300'000}, kCredits + 1}) {
    const std::size_t count = 3 * kCredits / bytes;
    run_job(GetParam(), [&](Communicator& group) {
      std::vector<char> data(bytes, group.rank() == 0 ? 'x' : '.');
      std::vector<char> none;
      if (group.rank() == 1) {
        // To reach this message the receiver must read everything that was sent before it.
        receive_bytes(group, none, 0, 9).wait();
        group.run(Barrier{});
        for (std::size_t i = 0; i < count; ++i) receive_bytes(group, data, 0, 0).wait();
        EXPECT_EQ(data.back(), 'x');
        return;
      }
      std::vector<Request> sends;
      for (std::size_t i = 0; i < count; ++i) sends.push_back(send_bytes(group, data, 1, 0));
      send_bytes(group, none, 1, 9).wait();
      EXPECT_LE(std::ranges::count_if(sends, &Request::done) * bytes, kCredits);
      group.run(Barrier{});
      for (const Request& send : sends) send.wait();
    });
  }
}

TEST_P(Messages, SmallSendsNeverWaitForAReceiverThatKeepsUp) {
  run_job(GetParam(), [](Communicator& group) {
    std::vector<char> out(30'000);
    std::vector<char> in(out.size());
    for (std::size_t turn = 0; turn * out.size() < 4 * kCredits; ++turn) {
      out.back() = static_cast<char>(turn);
      send_bytes(group, out, 1 - group.rank(), 0).wait();
      receive_bytes(group, in, 1 - group.rank(), 0).wait();
      ASSERT_EQ(in, out);
    }
  });
}

TEST_P(Messages, OfAnySizeKeepTheOrderOfTheirTag) {
  constexpr int kCount = 40;
  for (int seed = 0; seed < 3; ++seed) {
    run_job(GetParam(), [&](Communicator& group) {
      std::mt19937 random(seed);
      std::vector<std::vector<char>> sent;
      std::vector<int> tags;
      for (int index = 0; index < kCount; ++index) {
        sent.emplace_back(random() % ((kCredits * 3 / 2) >> (random() % 4 * 3)), static_cast<char>(index + 1));
        tags.push_back(static_cast<int>(random() % 3));
      }
      std::vector<Request> requests;
      requests.reserve(2UL * kCount);
      const int peer = 1 - group.rank();
      for (int index = 0; index < kCount; ++index)
        requests.push_back(send_bytes(group, sent[index], peer, tags[index]));

      std::vector<int> order(kCount);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, {}, [&](int index) { return (tags[index] + group.rank()) % 3; });
      std::vector<std::vector<char>> received(kCount);
      for (const int index : order) {
        received[index].resize(sent[index].size());
        requests.push_back(receive_bytes(group, received[index], random() % 2 == 0 ? peer : kAnySource, tags[index]));
        if (random() % 3 == 0) requests.back().wait();
      }
      for (const Request& request : requests) request.wait();
      EXPECT_TRUE(received == sent) << "seed " << seed;
    });
  }
}

TEST_P(Messages, ThatAGroupNeverTookReturnTheirCredits) {
  run_job(GetParam(), [](Communicator& world) {
    std::vector<char> data(100'000);
    std::vector<char> none;
    for (std::size_t sent = 0; sent < 3 * kCredits; sent += data.size()) {
      const auto group = world.split({0, 1});
      if (world.rank() == 0) send_bytes(*group, data, 1, 0).wait();
      (world.rank() == 0 ? send_bytes(world, none, 1, 0) : receive_bytes(world, none, 0, 0)).wait();
      world.run(Barrier{});
    }
    EXPECT_FALSE(world.error());
  });
}

TEST_P(Messages, TimeCountsOnlyWhileSomeoneWaits) {
  run_job(GetParam(), [](Communicator& world) {
    const auto group = world.split({0, 1}, {.timeout = 100ms});
    std::vector<char> small(1);
    std::vector<char> large(kCredits + 1);
    if (world.rank() == 1) {
      world.run(Barrier{});
      std::this_thread::sleep_for(400ms);
      send_bytes(*group, small, 0, 0).wait_for(30s);
      receive_bytes(*group, large, 0, 0).wait_for(30s);
    } else {
      const Request receive = receive_bytes(*group, small, 1, 0);
      const Request send = send_bytes(*group, large, 1, 0);
      std::this_thread::sleep_for(400ms);
      world.run(Barrier{});
      EXPECT_TRUE(receive.wait_for(30s) && send.wait_for(30s));
    }
    world.run(Barrier{});
  });
}

TEST_P(Messages, EachKindOfWaitHasADeadline) {
  run_job(GetParam(), [](Communicator& world) {
    std::vector<char> large(kCredits + 1);
    for (const int kind : {0, 1, 2}) {
      auto group = world.split({0, 1}, {.timeout = 100ms});
      if (world.rank() == 0) {
        const Request request = kind == 2 ? send_bytes(*group, large, 1, 0) : receive_bytes(*group, large, 1, 0);
        if (kind == 1) request.start_clock();
        if (kind == 2) group.reset();
        expect_report(error_of([&] { kind == 0 ? request.wait() : void(request.wait_for(30s)); }), ErrorKind::Timeout,
                      {1}, {kind == 2 ? "did not receive" : "did not send"});
      }
      world.run(Barrier{});
    }
  });
}

TEST_P(Messages, ARendezvousThatDoesNotFitItsReceiveFailsBothEnds) {
  run_job(GetParam(), [](Communicator& group) {
    std::vector<char> data(kCredits + group.rank());
    const Request request = group.rank() == 0 ? send_bytes(group, data, 1, 0) : receive_bytes(group, data, 0, 0);
    expect_report(error_of([&] { request.wait(); }), ErrorKind::Mismatch, {0, 1});
  });
}

/// Rank 0 sends in a new group, and aborts that after `pause`. Returns the error of this rank's end of the message.
std::optional<Error> give_up_after(std::chrono::microseconds pause, Communicator& world, std::size_t bytes) {
  // Its pages cost nothing until they are written.
  const std::unique_ptr<void, decltype(&std::free)> data(std::calloc(bytes, 1), std::free);
  const auto group = world.split({0, 1});
  std::optional<Error> error;
  world.run(Barrier{});
  if (world.rank() == 0) {
    const Request send = group->send({data.get(), bytes}, DataType::Byte, 1, 0);
    std::this_thread::sleep_for(pause);
    group->abort();
    error = error_of([&] { send.wait(); });
  } else if (bytes > kCredits) {
    error = error_of([&] { group->receive({data.get(), bytes}, DataType::Byte, 0, 0).wait(); });
  }
  for (int tries = 0; !group->error() && tries < 30'000; ++tries) std::this_thread::sleep_for(1ms);
  expect_report(group->error(), ErrorKind::Aborted, {0});
  std::this_thread::sleep_for(100ms);
  return error;
}

TEST_P(Messages, OneGivenUpHalfwayLeavesTheConnectionWhole) {
  // The smaller one sticks in the socket. The larger is accepted, and cut off on its way.
  for (const std::size_t bytes : {kCredits - 1000, 12 * kCredits}) {
    std::atomic<bool> cut_off = false;
    run_job(GetParam(), [&](Communicator& world) {
      std::optional<Error> error;
      // On busy cores the message can get through before the sender runs again. The smaller is then given up ever
      // sooner, and the larger grows until no time slice is long enough for it.
      for (int attempt = 0; attempt < 20 && !cut_off; ++attempt) {
        error = bytes > kCredits ? give_up_after(3ms, world, bytes << std::min(attempt, 5))
                                 : give_up_after(3000us / (1 << attempt), world, bytes);
        if (world.rank() == 0) cut_off = error.has_value();
        EXPECT_EQ(sum_of_ranks(world, 300'000), 3);
      }
      if (world.rank() == 0 || bytes > kCredits) expect_report(error, ErrorKind::Aborted, {0});
    });
  }
}

TEST_P(Messages, ArriveWholeAfterTheirSenderHasLeft) {
  run_job(GetParam(), [](Communicator& group) {
    std::vector<char> data(kCredits / 32, group.rank() == 0 ? 'x' : '.');
    for (int index = 0; index < 30; ++index) {
      if (group.rank() == 1) std::this_thread::sleep_for(5ms);
      (group.rank() == 0 ? send_bytes(group, data, 1, 0) : receive_bytes(group, data, 0, 0)).wait();
      EXPECT_EQ(data.back(), 'x');
    }
  });
}

}  // namespace
}  // namespace shoal::comm::test
