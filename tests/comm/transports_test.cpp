// Choosing a transport, spreading frames over flows, and the parts of the libfabric transport.

#include <cstdlib>
#include <future>
#include <numeric>

#include "comm/net/messaging/messenger.hpp"
#include "comm/net/startup/transports.hpp"
#include "comm/transport/libfabric/buffers.hpp"
#include "comm/transport/libfabric/endpoint.hpp"
#include "comm/transport/libfabric/packets.hpp"
#include "fake_device.hpp"
#include "job.hpp"
#include "pipes.hpp"

namespace shoal::comm::test {
namespace {

TEST(TransportChoice, RefusesSettingsThatCannotHold) {
  for (const Options& options : std::vector<Options>{{.interface = "lo,"},
                                                     {.interface = "lo, ,lo"},
                                                     {.interface = "lo,absent0"},
                                                     {.streams = 0},
                                                     {.streams = 17},
                                                     {.transport = Transport::Libfabric, .interface = "lo,lo"},
                                                     {.transport = Transport::Libfabric, .streams = 2}}) {
    MemoryStore store;
    EXPECT_THROW(Communicator(store, 0, 2, options), std::invalid_argument);
  }
}

TEST(TransportChoice, IsTheOneThatThisRunOfTheSuiteAskedFor) {
  const auto is_set = [](const char* name) { return std::getenv(name) != nullptr; };
  run_job("aab", [&](Communicator& group) {
    const Description description = group.describe();
    EXPECT_EQ(description.transports, (std::vector<std::string>{"shm", is_set("FI_PROVIDER") ? "libfabric" : "tcp"}));
    EXPECT_EQ(description.provider.empty(), !is_set("FI_PROVIDER"));
    EXPECT_EQ(description.encryption, is_set("SHOAL_ENCRYPT") ? "" : "TLS 1.3");
    const char* link = is_set("FI_VERBS_IFACE") ? "rxe0" : "lo";
    EXPECT_EQ(description.links, std::vector<std::string>(is_set("SHOAL_SOCKET_IFNAME") ? 3 : 1, link));
  });
}

TEST(TransportChoice, NamesARankWhoseRdmaReachesNobody) {
  if (!std::getenv("STRICT_LIBFABRIC")) GTEST_SKIP() << "needs the strict libfabric";
  setenv("STRICT_LIBFABRIC_UNPLUGGED", "1", 1);
  MemoryStore store;
  on_threads(2, [&](int rank) {
    const Options forced = options_for("ab", rank, {.group = {.timeout = 3s}, .transport = Transport::Libfabric});
    expect_report(error_of([&] { Communicator(store, rank, 2, forced); }), ErrorKind::Mismatch, {1},
                  {"cannot use libfabric"});
  });
  unsetenv("STRICT_LIBFABRIC_UNPLUGGED");
}

TEST(Links, ALinkLocalAddressOfTheStoresHostIsPassedOver) {
  EXPECT_TRUE(resolve("fe80::1%lo").empty());
  run_job("ab", [](Communicator& group) { EXPECT_EQ(sum_of_ranks(group), 3); }, {.store_host = "fe80::1%lo"});
}

TEST(Links, EachGetsAFlowOnceThereIsMuchToSendAndUnequalListsPairUp) {
  MemoryStore store;
  on_threads(2, [&](int rank) {
    const Options options{
        .transport = Transport::Tcp, .interface = rank == 0 ? "lo, lo,lo,lo" : "lo,lo,lo", .streams = 1};
    Communicator group(store, rank, 2, options_for("ab", rank, options));
    EXPECT_EQ(sum_of_ranks(group), 3);
    EXPECT_EQ(group.describe().connections, 1);
    std::vector<std::int32_t> values(1 << 20);
    // The main connection, and two flows in each direction.
    for (int open = 0, round = 0; round < 5 || open == 0; ++round) {
      ASSERT_LT(round, 1000);
      std::iota(values.begin(), values.end(), round);
      group.run(AllReduce{values.data(), values.data(), values.size(), DataType::Int32});
      for (int index = 0; index < std::ssize(values); index += 997) ASSERT_EQ(values[index], 2 * (index + round));
      open = group.describe().connections == 5 ? 1 : 0;
      group.run(AllReduce{&open, &open, 1, DataType::Int32, {ReduceOp::Min}});
    }
  });
}

/// A messenger of rank 0, whose connections a test supplies.
struct LoneMessenger {
  Settings settings{0, 3, {.transport = Transport::Tcp, .interface = "", .key_file = "", .streams = 1}};
  Roster roster{.cards = {{.leader = 0}, {.leader = 1}, {.leader = 2}}};
  Pipe in;
  std::array<Pipe, 3> out;
  std::mt19937 random{3};
  std::optional<Fault> fault;
  Messenger messenger{roster, settings, [this](int /*peer*/, const Fault& told) { fault = told; }};
};

struct Send : Transfer {
  Send(int to, std::vector<char>& data) : extent{reinterpret_cast<std::byte*>(data.data()), data.size()} {
    is_send = true;
    peer = to;
    envelope = {1, kCollectiveTag, 0, data.size()};
    cursor = Cursor({&extent, 1});
  }
  Extent extent;
  CompletionQueue completions;
};

bool drive_a_while(Messenger& messenger, Send& send) {
  std::vector<Transfer*> ended;
  for (int turn = 0; turn < 200 && send.pending(); ++turn) messenger.drive(send.completions, ended);
  return !send.pending();
}

TEST(Messengers, ServeOnePeerWhileACallToAnotherIsUnderWay) {
  struct Slow : PipeEnd {
    using PipeEnd::PipeEnd;
    std::optional<std::size_t> write(std::span<const iovec> pieces) override {
      entered.set_value();
      EXPECT_EQ(released.get_future().wait_for(30s), std::future_status::ready);
      return pieces[0].iov_len + pieces[1].iov_len;
    }
    std::promise<void> entered;
    std::promise<void> released;
  };
  LoneMessenger lone;
  auto owned = std::make_unique<Slow>(lone.in, lone.out[1], lone.random);
  Slow& slow = *owned;
  lone.messenger.adopt({.from = 1, .purpose = Purpose::Data}, std::move(owned));
  lone.messenger.adopt({.from = 2, .purpose = Purpose::Data},
                       std::make_unique<PipeEnd>(lone.in, lone.out[2], lone.random));
  std::vector<char> data(100);
  Send first(1, data);
  Send second(2, data);
  const std::jthread other([&] { EXPECT_TRUE(lone.messenger.post(first, first.completions)); });
  slow.entered.get_future().wait();
  lone.messenger.post(second, second.completions);
  EXPECT_TRUE(drive_a_while(lone.messenger, second) && first.pending());
  slow.released.set_value();
}

TEST(Messengers, NeverCompleteAMessageWhoseMemoryIsStillBorrowed) {
  struct Borrower : PipeEnd {
    using PipeEnd::PipeEnd;
    std::optional<std::size_t> lend(std::span<const iovec> pieces) override {
      borrowing = true;
      return write(pieces);
    }
    bool can_borrow() const override { return true; }
    bool has_borrowed() const override { return borrowing; }
    bool borrowing = false;
  };
  for (const bool gives_up : {false, true}) {
    LoneMessenger lone;
    auto owned = std::make_unique<Borrower>(lone.in, lone.out[1], lone.random);
    Borrower& borrower = *owned;
    lone.messenger.adopt({.from = 1, .purpose = Purpose::Data}, std::move(owned));
    std::vector<char> data(100'000, 'x');
    data.back() = 'z';
    std::vector<char> small(1, 'y');
    Send send(1, data);
    Send next(1, small);
    lone.messenger.post(send, send.completions);
    EXPECT_FALSE(drive_a_while(lone.messenger, send));
    if (gives_up) lone.messenger.cancel(send);
    borrower.borrowing = gives_up;
    lone.messenger.post(next, next.completions);
    EXPECT_TRUE(drive_a_while(lone.messenger, next));
    EXPECT_EQ(lone.out[1].bytes.find("xz") == std::string::npos, gives_up);
  }
}

TEST(Messengers, GiveTheReasonOfADeviceThatFailsOrNeverConnectsAndCallNobodyDead) {
  on_threads(2, [](int kind) {
    auto device = std::make_unique<FakeDevice>();
    device->answer_to_sends = kind == 0 ? Device::Posted::Failed : Device::Posted::TryLater;
    std::string address;
    const auto endpoint = open_libfabric_endpoint(std::move(device), 0, 50ms, address);
    LoneMessenger lone;
    lone.messenger.adopt({.from = 1, .purpose = Purpose::Data},
                         endpoint->dial(PacketAddress{1, 0, "there"}.to_bytes()));
    std::vector<char> data(100);
    Send send(1, data);
    lone.messenger.post(send, send.completions);
    std::vector<Messenger::Progress> peers;
    for (int tries = 0; tries < 3000 && !lone.fault; ++tries, std::this_thread::sleep_for(10ms)) {
      ASSERT_FALSE(drive_a_while(lone.messenger, send));
      lone.messenger.survey(send.completions, peers);
      ASSERT_FALSE(peers.at(0).broken);
    }
    expect_report(lone.fault.value_or(Fault{}).to_error(), ErrorKind::System, {0, 1},
                  {kind == 0 ? "says: the cable is cut" : "has not connected within"});
    lone.messenger.cancel(send);
  });
}

TEST(Registrations, AreMadeOnceForABlockAndNeverServeItsSuccessor) {
  FakeDevice device;
  RegistrationCache cache(device);
  std::vector<std::byte> memory(1000);
  const auto block_at = [&](std::size_t offset, std::size_t bytes) {
    std::shared_ptr<std::byte> block(&memory[offset], [](std::byte*) {});
    cache.add(block, bytes);
    return block;
  };
  auto block = block_at(100, 400);
  auto pinned = cache.borrow(&memory[100], 400);
  EXPECT_TRUE(pinned && cache.borrow(&memory[300], 50));
  EXPECT_FALSE(cache.borrow(&memory[99], 10) || cache.borrow(&memory[450], 51));
  EXPECT_EQ(device.registered, 1);

  block.reset();
  cache.sweep();
  EXPECT_EQ(device.open_registrations, 1);
  pinned.reset();
  EXPECT_FALSE(cache.borrow(&memory[100], 400));
  for (const std::size_t offset : {100, 0}) {
    block = block_at(offset, 600);
    EXPECT_TRUE(cache.borrow(&memory[100], 400));
    EXPECT_EQ(device.open_registrations, 1);
    block.reset();
  }
  EXPECT_EQ(device.registered, 3);
  cache.sweep();
  EXPECT_EQ(device.open_registrations, 0);

  device.refuses_memory = true;
  block = block_at(0, 600);
  EXPECT_FALSE(cache.borrow(memory.data(), 400));
}

TEST(Packets, AreReadInOrderHoweverTheyArriveAndAWindowBoundsThem) {
  std::mt19937 random(8);
  const std::string bytes(Device::kLongestMessage, 'p');
  PacketInbox<std::uint32_t> inbox;
  std::uint32_t credit = kPacketWindow;
  std::uint32_t sent = 0;
  const auto add = [&](std::uint32_t number, std::size_t size) {
    return inbox.add(number % (1U << PacketTag::kNumberBits), {bytes.data(), size}, std::uint32_t{number});
  };
  for (std::uint32_t read = 0; read < 20'000; credit += inbox.take_credit()) {
    ASSERT_GE(credit, credit_for(bytes.size()));
    std::vector<std::pair<std::uint32_t, std::size_t>> flight;
    while (credit >= credit_for(bytes.size()) && random() % 50 != 0)
      credit -= credit_for(flight.emplace_back(sent++, 1 + random() % (bytes.size() >> random() % 18)).second);
    std::ranges::shuffle(flight, random);
    for (const auto& [number, size] : flight) ASSERT_TRUE(add(number, size) && !add(number, size));
    ASSERT_EQ(credit < credit_for(bytes.size()) && add(sent, bytes.size()), false);
    for (; inbox.front(); inbox.pop()) ASSERT_EQ(inbox.front()->storage, read++);
    ASSERT_FALSE(add(read - 1, 1));
  }
}

}  // namespace
}  // namespace shoal::comm::test
