#include <gtest/gtest.h>
#include <poll.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <array>
#include <chrono>
#include <future>
#include <memory>
#include <random>
#include <string>

#include "survive/store/store_client.hpp"
#include "survive/store/store_server.hpp"

namespace shoal::survival {
namespace {

using namespace std::chrono_literals;

class Store : public testing::Test {
 protected:
  c10::intrusive_ptr<c10d::Store> join() const { return join_store("127.0.0.1", port); }

  std::unique_ptr<StoreServer> server = std::make_unique<StoreServer>(comm::local_address("", ""));
  int port = server->port();
};

TEST_F(Store, AnswersAsLibTorchsDoes) {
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

TEST_F(Store, AWaitEndsWithTheKeyTheTimeoutOrTheServer) {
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

TEST_F(Store, DropsAClientThatTalksNonsense) {
  const std::string cut_short = std::string("\3\0\0\0", 4) + "abc";
  for (const std::string& bytes : {std::string("GET / HTTP/1.1\r\n"), cut_short, encode_fields({}),
                                   encode_fields({"set", "key"}), encode_fields({"add", "key", "x"})}) {
    const comm::Descriptor socket = begin_connecting("127.0.0.1", port);
    ASSERT_EQ(comm::send_some(socket, bytes.data(), bytes.size()), bytes.size());
    pollfd polled{socket.get(), POLLIN, 0};
    ASSERT_EQ(poll(&polled, 1, 60000), 1);
    char answer = 0;
    EXPECT_EQ(comm::receive_some(socket, &answer, 1), std::nullopt);
  }
  EXPECT_EQ(join()->getNumKeys(), 0);
}

}  // namespace
}  // namespace shoal::survival
