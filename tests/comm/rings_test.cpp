// The transport inside a host, and who sees an asynchronous call through.

#include "comm/transport/rings/rings.hpp"

#include <unistd.h>

#include <future>
#include <random>

#include "comm/os/sleep.hpp"
#include "comm/transport/sockets/endpoints.hpp"
#include "job.hpp"

namespace shoal::comm::test {
namespace {

struct RingPair {
  explicit RingPair(std::size_t ring_bytes) {
    const std::string name = "shoal-rings-test-" + std::to_string(getpid());
    const auto endpoint = open_local_endpoint(name);
    dialler = dial_rings(endpoint->dial(name), 2, ring_bytes);
    EXPECT_EQ(write_some(*dialler, "hi"), 2);
    std::unique_ptr<Connection> socket = endpoint->accept();
    std::string opening(2, ' ');
    Descriptor memory;
    receive_some(*socket->socket(), opening.data(), opening.size(), memory);
    EXPECT_EQ(opening, "hi");
    acceptor = accept_rings(std::move(socket), memory);
  }

  std::unique_ptr<Connection> dialler;
  std::unique_ptr<Connection> acceptor;
};

/// False if nothing woke it.
bool sleep_on(Connection& connection, bool reading) {
  std::vector descriptors = {connection.to_poll(reading, !reading)};
  wait_for_any(descriptors, 20s);
  return descriptors.front().revents != 0;
}

TEST(Rings, DeliverEveryByteInOrderAndMissNoWakeUp) {
  for (const std::size_t ring_bytes : {64, 4096, 262144}) {
    std::string sent(ring_bytes * 2000 % 5'000'000, ' ');
    std::ranges::generate(sent, [random = std::minstd_rand(1)]() mutable { return static_cast<char>(random()); });
    RingPair pair(ring_bytes);
    std::string received;
    on_threads(2, [&](int side) {
      std::minstd_rand random(side + 2);
      const auto some = [&] { return random() % (2 * ring_bytes) + 1; };
      for (std::string_view rest = sent; side == 0 && !rest.empty();) {
        const std::size_t bytes = write_some(*pair.dialler, rest.substr(0, some())).value_or(rest.size());
        rest.remove_prefix(bytes);
        ASSERT_TRUE(bytes > 0 || sleep_on(*pair.dialler, false));
      }
      if (side == 0) return pair.dialler.reset();
      std::string buffer(2 * ring_bytes, ' ');
      while (const auto bytes = read_some(*pair.acceptor, buffer.data(), some())) {
        received.append(buffer, 0, *bytes);
        ASSERT_TRUE(*bytes > 0 || sleep_on(*pair.acceptor, true));
      }
    });
    EXPECT_TRUE(received == sent) << ring_bytes;
    EXPECT_EQ(write_some(*pair.acceptor, "late"), std::nullopt);
  }
}

TEST(Rings, NeedTheirMemory) { EXPECT_THROW(accept_rings(nullptr, {}), std::system_error); }

/// So that the progress threads doze.
void wait_promptly(Communicator& group) {
  for (int round = 0; round < 20; ++round) {
    int value = 1;
    group.start(AllReduce{&value, &value, 1, DataType::Int32}).wait();
    group.send({&value, 1}, DataType::Int32, 1 - group.rank(), 7).wait();
    group.receive({&value, 1}, DataType::Int32, 1 - group.rank(), 7).wait();
    EXPECT_EQ(value, 2);
  }
}

TEST(Carrying, CallsThatNobodyWaitsForStillEndAndOnNoOtherWaitersThread) {
  run_job("aa", [](Communicator& group) {
    for (int round = 0; round < 30; ++round) {
      wait_promptly(group);
      std::promise<std::thread::id> summed;
      std::promise<std::thread::id> received;
      int in = -1;
      const auto tell = [](auto& promise) {
        return [&promise](const Outcome&) { promise.set_value(std::this_thread::get_id()); };
      };
      std::vector<Request> requests;
      std::thread([&] {
        requests = {group.start(Barrier{}, {}, tell(summed)),
                    group.receive({&in, 1}, DataType::Int32, 1 - group.rank(), 0, {}, tell(received))};
      }).join();
      group.send({&round, 1}, DataType::Int32, 1 - group.rank(), 0).wait();
      if (round % 2 == 0) wait_promptly(group);
      for (auto* promise : {&summed, &received}) {
        auto future = promise->get_future();
        ASSERT_EQ(future.wait_for(20s), std::future_status::ready);
        EXPECT_NE(future.get(), std::this_thread::get_id());
      }
      for (const Request& request : requests) request.wait();
      EXPECT_EQ(in, round);
    }
  });
}

TEST(Closing, RanksThatStillSendToEachOtherDoNotWaitForTheTimeout) {
  for (const char* layout : {"aa", "ab"}) {
    MemoryStore store;
    std::atomic<int> delivered = 0;
    on_threads(2, [&](int rank) {
      const std::vector<char> out(64 << 20, static_cast<char>(1 + rank));
      std::vector<char> in(out.size());
      {
        Communicator group(store, rank, 2, options_for(layout, rank));
        group.run(Barrier{});
        group.receive({in.data(), in.size()}, DataType::Byte, 1 - rank, 0);
        group.send({out.data(), out.size()}, DataType::Byte, 1 - rank, 0, {}, [&](const Outcome& outcome) {
          delivered += outcome.error ? 0 : 1;
          EXPECT_TRUE(!outcome.error || outcome.error->kind() == ErrorKind::PeerLost);
        });
      }
    });
    EXPECT_GE(delivered, 1) << layout;
  }
}

TEST(Carrying, ACompletionMayStartACallAndDropTheGroup) {
  MemoryStore store;
  on_threads(2, [&](int rank) {
    auto group = std::make_unique<Communicator>(store, rank, 2, options_for("aa", rank));
    wait_promptly(*group);
    int value = 1;
    std::vector<Request> later;
    std::promise<void> started;
    const Request first = group->start(Barrier{}, {}, [&](const Outcome&) {
      started.get_future().wait();
      EXPECT_THROW(group->run(Barrier{}), std::logic_error);
      later.push_back(group->start(AllReduce{&value, &value, 1, DataType::Int32}));
      group = nullptr;
    });
    started.set_value();
    first.wait();
    later.front().wait();
    EXPECT_EQ(value, 2);
  });
}

}  // namespace
}  // namespace shoal::comm::test
