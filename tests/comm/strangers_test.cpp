// Connections to a job's own loopback ports from something that is not one of its ranks.

#include <sys/stat.h>
#include <unistd.h>

#include <deque>
#include <filesystem>

#include "comm/net/acceptor.hpp"
#include "comm/os/sleep.hpp"
#include "comm/transport/tls/encryption.hpp"
#include "job.hpp"
#include "reference.hpp"

namespace shoal::comm::test {
namespace {

/// Sends `bytes`, and returns whether the other side then hung up without a word.
bool is_dropped(const Descriptor& socket, const std::string& bytes) {
  std::vector<pollfd> ready = {{socket.get(), POLLOUT, 0}};
  wait_for_any(ready, 30s);
  send_some(socket, bytes.data(), bytes.size());
  ready = {{socket.get(), POLLIN, 0}};
  wait_for_any(ready, 30s);
  char reply = 0;
  return !receive_some(socket, &reply, 1);
}

Invitation invitation_in(MemoryStore& store) {
  for (int tries = 0; tries < 30'000 && !store.try_get("shoal/invitation"); ++tries) std::this_thread::sleep_for(1ms);
  return decode_invitation(store.try_get("shoal/invitation").value_or("")).value_or(Invitation{});
}

Address address_of_rank_0(const Communicator& group) {
  const std::string text = group.describe().members[0].address;
  return {.ip = {127, 0, 0, 1}, .port = static_cast<std::uint16_t>(std::stoi(text.substr(text.rfind(':') + 1)))};
}

/// Tries all that a reader of the store could send, with openings that are valid but for one field.
void knock(const std::function<Descriptor()>& dial, const Invitation& invitation) {
  std::mt19937_64 random(11);
  const Bytes noise = random_values(random, DataType::UInt8, 3000);
  const Roster outsider{.rank = 1};
  const Roster reader{.rank = 1, .credentials = {invitation.secret}};
  const std::vector<std::string> openings = {
      std::string(reinterpret_cast<const char*>(noise.data()), noise.size()),
      std::string(100, '\xff'),
      outsider.hello(0, Purpose::Join),
      outsider.hello(0, Purpose::Control) + encode(Message{Verdict{1}, 1, Message::kEveryone, 1}),
      outsider.hello(0, Purpose::Data),
      reader.hello(1, Purpose::Data),
      outsider.hello(0, Purpose::Flow, 0, 1),
      reader.hello(0, static_cast<Purpose>(9)),
      Roster{.rank = 7, .credentials = {invitation.secret}}.hello(0, Purpose::Data),
  };
  for (const std::string& opening : openings) EXPECT_TRUE(is_dropped(dial(), opening));
  if (invitation.authentication != Authentication::None) {
    EXPECT_TRUE(is_dropped(dial(), reader.hello(0, Purpose::Flow, 0, 1)));
  }
}

TEST(Strangers, AreDroppedDuringStartUpAndAfter) {
  for (const char* layout : {"aa", "ab"}) {
    MemoryStore store;
    on_threads(2, [&](int rank) {
      const Invitation invitation = rank == 1 ? invitation_in(store) : Invitation{};
      std::vector<Descriptor> idlers;
      if (rank == 1) knock([&] { return dial_tcp(invitation.root); }, invitation);
      Communicator group(store, rank, 2, options_for(layout, rank));
      if (rank == 1) knock([&] { return dial_local(Roster{.job = invitation.job}.local_name_of(0)); }, invitation);
      if (rank == 1 && layout[1] == 'b') {
        knock([&] { return dial_tcp(address_of_rank_0(group)); }, invitation);
        while (idlers.size() < 200) idlers.push_back(dial_tcp(address_of_rank_0(group)));
      }
      EXPECT_EQ(sum_of_ranks(group, 100'000), 3);
      EXPECT_FALSE(group.error());
    });
  }
}

TEST(Strangers, CannotReplayAnOpening) {
  MemoryStore store;
  on_threads(2, [&](int rank) {
    Communicator group(store, rank, 2, options_for("ab", rank, {.key_file = "", .encrypt = false}));
    if (rank == 1) {
      const Roster insider{.rank = 1, .credentials = {invitation_in(store).secret}};
      const std::string opening = insider.hello(0, Purpose::Flow, 0, 1);
      const Descriptor first = dial_tcp(address_of_rank_0(group));
      EXPECT_FALSE(is_dropped(first, opening));
      EXPECT_TRUE(is_dropped(dial_tcp(address_of_rank_0(group)), opening));
    }
    EXPECT_EQ(sum_of_ranks(group), 3);
  });
}

TEST(Strangers, HoldFewDescriptorsOverAllGroupsAndCrowdOutNoMember) {
  constexpr int kGroups = 3;
  constexpr int kEach = 200;
  make_room_for_descriptors(std::size_t{2} * kGroups * kEach);
  std::deque<Acceptor> acceptors;
  std::array<Address, kGroups> addresses;
  for (Address& address : addresses) {
    address = local_address("", "");
    acceptors.emplace_back(Secret{1}, 0, 2).watch({.tcp = {encrypt(open_tcp_endpoint(address, false), Key{1})}});
  }
  const auto send_first = [](const Address& address, std::string_view bytes) {
    Descriptor socket = dial_tcp(address);
    std::vector<pollfd> ready = {{socket.get(), POLLOUT, 0}};
    wait_for_any(ready, 30s);
    send_some(socket, bytes.data(), bytes.size());
    return socket;
  };
  // It is in the middle of its handshake as they come.
  const auto member = encrypt(connection_over(send_first(addresses[0], "")), Key{1}, Side::Dialling);
  std::string opening = Hello{.from = 1, .purpose = Purpose::Data}.opening({1});
  ASSERT_EQ(write_some(*member, opening), 0);
  std::vector<Descriptor> strangers;
  for (int index = 0; index < kGroups * kEach; ++index) {
    strangers.push_back(send_first(addresses[index / kEach], "\x16"));
    EXPECT_TRUE(acceptors[index / kEach].admit().empty());
  }
  std::vector<pollfd> held;
  for (const Acceptor& acceptor : acceptors) acceptor.append_to(held);
  EXPECT_LT(held.size(), 128 + 4 * kGroups);
  std::size_t admitted = 0;
  for (int tries = 0; tries < 30'000 && admitted == 0; ++tries, std::this_thread::sleep_for(1ms)) {
    opening.erase(0, write_some(*member, opening).value_or(0));
    admitted = acceptors[0].admit().size();
  }
  EXPECT_EQ(admitted, 1);
}

TEST(Strangers, AreDroppedAfterTheTimeoutWhetherSilentOrSlow) {
  constexpr Milliseconds kTimeout{300};
  Address address = local_address("", "");
  const std::string name = "shoal-test-" + std::to_string(getpid());
  Acceptor acceptor(Secret{1}, 0, 2, kTimeout);
  acceptor.watch({.local = open_local_endpoint(name), .tcp = {encrypt(open_tcp_endpoint(address, false), Key{1})}});
  const Instant start = Clock::now();
  const std::array strangers = {dial_local(name), dial_tcp(address), dial_tcp(address)};
  // Each has begun the longest first message of a handshake. The last sends a byte more on every turn.
  const std::string opening("\x16\x03\x01\x40\x00", 5);
  for (const Descriptor& stranger : std::span(strangers).subspan(1)) {
    std::vector<pollfd> ready = {{stranger.get(), POLLOUT, 0}};
    wait_for_any(ready, 30s);
    ASSERT_EQ(send_some(stranger, opening.data(), opening.size()), opening.size());
  }
  const auto has_ended = [](const Descriptor& stranger) {
    char byte = 0;
    return !receive_some(stranger, &byte, 1);
  };
  for (int turn = 0; !std::ranges::all_of(strangers, has_ended); ++turn, std::this_thread::sleep_for(5ms)) {
    ASSERT_LT(turn, 5000);
    send_some(strangers.back(), "x", 1);
    EXPECT_TRUE(acceptor.admit().empty());
    EXPECT_TRUE(std::ranges::none_of(strangers, has_ended) || Clock::now() - start >= kTimeout);
  }
}

TEST(Strangers, CannotOpenTheSharedMemory) {
  run_job("aa", [](Communicator& group) {
    const auto memory = group.allocate(1);
    group.run(Barrier{});
    int files = 0;
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      std::error_code closed;
      struct stat facts {};
      if (!std::filesystem::read_symlink(entry, closed).string().starts_with("/memfd:shoal-arena") ||
          stat(entry.path().c_str(), &facts) != 0)
        continue;
      EXPECT_EQ(facts.st_mode & 0777, 0600);
      ++files;
    }
    EXPECT_GE(files, 2);
    group.run(Barrier{});
  });
}

TEST(Strangers, FaceTheRealSipHash) {
  // Entries 0 and 8 of the test vectors that come with SipHash-2-4.
  const Secret key = {0x0706050403020100, 0x0f0e0d0c0b0a0908};
  EXPECT_EQ(keyed_hash(key, {}), 0x726fdb47dd0e0e31);
  EXPECT_EQ(keyed_hash(key, std::span(key).first(1)), 0x93f5f5799a932462);
}

}  // namespace
}  // namespace shoal::comm::test
