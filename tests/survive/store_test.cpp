#include <gtest/gtest.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <array>
#include <chrono>
#include <future>
#include <memory>
#include <random>
#include <string>

#include "comm/codec.hpp"
#include "comm/net/roster.hpp"
#include "survive/store/store_client.hpp"
#include "survive/store/store_server.hpp"

namespace shoal::survival {
namespace {

using namespace std::chrono_literals;

/// For "one_host", "clear" or "tls".
comm::SideChannel access_for(const std::string& kind, const comm::Key& key) {
  if (kind == "one_host") return {};
  const comm::Address loopback = comm::local_address("", "");
  return comm::SideChannel(comm::Roster{.credentials = {{1}, kind == "tls" ? std::optional(key) : std::nullopt},
                                        .cards = {{loopback, 0}, {loopback, 1}}});
}

/// Sends `bytes`, and returns whether the other side then hung up without an answer.
bool hangs_up_on(comm::BufferedConnection connection, const std::string& bytes) {
  connection.send(bytes);
  for (int turn = 0; turn < 600; ++turn) {
    std::vector ready = {connection.to_poll()};
    comm::wait_for_any(ready, 100ms);
    connection.flush();
    if (std::string answer; !connection.receive(answer) || !answer.empty()) return answer.empty();
  }
  return false;
}

class Store : public testing::TestWithParam<std::string> {
 protected:
  c10::intrusive_ptr<c10d::Store> join() const { return join_store(access, "127.0.0.1", port); }

  comm::SideChannel access = access_for(GetParam(), {1});
  std::unique_ptr<StoreServer> server = std::make_unique<StoreServer>(access);
  int port = server->port();
};

TEST_P(Store, AnswersAsLibTorchsDoes) {
  const c10::intrusive_ptr<c10d::Store> reference = c10::make_intrusive<c10d::HashStore>();
  const std::array clients{join(), join()->clone()};
  std::mt19937 random(1);
  const auto number = [&] { return random() % 4 == 0 ? std::string() : std::to_string(random() % 3); };
  for (int round = 0; round < 2000; ++round) {
    const std::string key = "key" + number();
    const std::string first = number();
    const std::string second = std::to_string(random() % 3);
    const auto act = [&, action = random() % 5](c10d::Store& store) -> std::string {
      if (action == 0) return store.compareSet(key, first, second);
      if (action == 1) return std::to_string(store.add(key, -1));
      if (action == 2) return store.deleteKey(key) ? "deleted" : "absent";
      if (action == 3) store.set(key, second);
      return store.check({key, "key"}) ? store.get_to_str(key) : std::to_string(store.getNumKeys());
    };
    ASSERT_EQ(act(*clients.at(random() % 2)), act(*reference)) << round;
  }
}

TEST_P(Store, AWaitEndsWithTheKeyTheTimeoutOrTheServer) {
  const auto store = join();
  const std::string large(3 << 20, '\0');
  auto value = std::async(std::launch::async, [&] { return store->get_to_str("large"); });
  store->set("large", large);
  EXPECT_EQ(value.get(), large);
  EXPECT_THROW(store->wait({"never"}, 20ms), c10::DistStoreError);

  store->setTimeout(10min);
  auto waiting = std::async(std::launch::async, [&] { store->wait({"never"}); });
  server.reset();
  EXPECT_THROW(waiting.get(), c10::DistNetworkError);
  EXPECT_FALSE(join());
}

TEST_P(Store, DropsAClientThatTalksNonsense) {
  const std::string cut_short = std::string("\3\0\0\0", 4) + "abc";
  for (const std::string& bytes :
       {std::string("GET / HTTP/1.1\r\n"), cut_short, comm::codec::frame(Fields{}),
        comm::codec::frame(Fields{"set", "key"}), comm::codec::frame(Fields{"add", "key", "x"})}) {
    EXPECT_TRUE(hangs_up_on(access.connect("127.0.0.1", port), bytes));
  }
  EXPECT_EQ(join()->getNumKeys(), 0);
}

TEST_P(Store, TakesNoRequestFromAStranger) {
  const std::string request = comm::codec::frame(Fields{"set", "veto", std::string(100, 'x')});
  const auto plain = [&] {
    comm::BufferedConnection connection;
    connection.attach(comm::connection_over(access.begin_connecting("127.0.0.1", port)));
    return connection;
  };
  const auto opening = [](std::uint64_t secret) {
    return comm::Hello{.purpose = comm::Purpose::Store}.opening({secret});
  };
  EXPECT_TRUE(hangs_up_on(plain(), request));
  EXPECT_TRUE(hangs_up_on(plain(), opening(2) + request));
  if (GetParam() == "tls") {
    EXPECT_TRUE(hangs_up_on(plain(), opening(1) + request));
    EXPECT_FALSE(join_store(access_for("tls", {2}), "127.0.0.1", port));
  }
  EXPECT_EQ(join()->getNumKeys(), 0);
}

INSTANTIATE_TEST_SUITE_P(, Store, testing::Values("one_host", "clear", "tls"),
                         [](const auto& each) { return each.param; });

}  // namespace
}  // namespace shoal::survival
