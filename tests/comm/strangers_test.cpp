// Connections to a job's own loopback ports from something that is not one of its ranks.

#include <sys/stat.h>

#include <filesystem>

#include "comm/net/roster.hpp"
#include "comm/os/sleep.hpp"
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

void knock(const Invitation& invitation) {
  std::mt19937_64 random(11);
  const Bytes noise = random_values(random, DataType::UInt8, 3000);
  const Roster outsider{.rank = 1, .invitation = {.job = invitation.job}};
  const Roster insider{.rank = 1, .invitation = invitation};
  const std::vector<std::string> openings = {
      std::string(reinterpret_cast<const char*>(noise.data()), noise.size()),
      std::string(100, '\xff'),
      outsider.hello(0, Purpose::Join),
      outsider.hello(0, Purpose::Control) + encode(Message{Verdict{1}, 1, Message::kEveryone, 1}),
      outsider.hello(0, Purpose::Data),
      insider.hello(1, Purpose::Data),
      outsider.hello(0, Purpose::Stream, 0, 1),
      insider.hello(0, static_cast<Purpose>(9)),
      Roster{.rank = 7, .invitation = invitation}.hello(0, Purpose::Data),
  };
  for (const std::string& opening : openings) {
    EXPECT_TRUE(is_dropped(dial_tcp(invitation.root), opening));
    EXPECT_TRUE(is_dropped(dial_local(outsider.local_name_of(0)), opening));
  }
}

TEST(Strangers, AreDroppedDuringStartUpAndAfter) {
  for (const char* layout : {"aa", "ab"}) {
    MemoryStore store;
    on_threads(2, [&](int rank) {
      std::vector<Descriptor> idlers;
      if (rank == 1) knock(invitation_in(store));
      Communicator group(store, rank, 2, options_for(layout, rank));
      if (rank == 1) {
        knock(invitation_in(store));
        while (idlers.size() < 200) idlers.push_back(dial_tcp(invitation_in(store).root));
      }
      EXPECT_EQ(sum_of_ranks(group, 100'000), 3);
      EXPECT_FALSE(group.error());
    });
  }
}

TEST(Strangers, CannotReplayAnOpening) {
  MemoryStore store;
  on_threads(2, [&](int rank) {
    Communicator group(store, rank, 2, options_for("ab", rank, {.key_file = ""}));
    if (rank == 1) {
      const Invitation invitation = invitation_in(store);
      const std::string opening = Roster{.rank = 1, .invitation = invitation}.hello(0, Purpose::Stream, 0, 1);
      const Descriptor first = dial_tcp(invitation.root);
      EXPECT_FALSE(is_dropped(first, opening));
      EXPECT_TRUE(is_dropped(dial_tcp(invitation.root), opening));
    }
    EXPECT_EQ(sum_of_ranks(group), 3);
  });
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
