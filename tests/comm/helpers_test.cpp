// Threads that encrypt on a rank's further cores.

#include "comm/transport/helpers/helpers.hpp"

#include <sched.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <random>

#include "comm/net/cores.hpp"
#include "comm/os/limits.hpp"
#include "comm/os/sleep.hpp"
#include "comm/transport/tls/encryption.hpp"
#include "job.hpp"

namespace {
thread_local int pretended_cores = 0;
}

// This takes the C library's place, so that a thread or, through PRETENDED_CORES, the whole suite has any number.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int sched_getaffinity(pid_t process, std::size_t bytes, cpu_set_t* cores) noexcept {
  const char* text = std::getenv("PRETENDED_CORES");
  const long count = pretended_cores > 0 || !text ? pretended_cores : std::strtol(text, nullptr, 10);
  std::memset(cores, 0, bytes);
  for (long core = 0; core < count; ++core) CPU_SET_S(core, bytes, cores);
  return count > 0 || syscall(SYS_sched_getaffinity, process, bytes, cores) > 0 ? 0 : -1;
}

namespace shoal::comm::test {
namespace {

TEST(SpareCores, AreWhatIsLeftOfARanksShare) {
  const auto spare = [](const std::vector<Card>& cards) { return spare_cores(cards, 0); };
  const auto on = [](const char* machine, CoresCard cores) { return Card{.machine = machine, .cores = cores}; };
  EXPECT_EQ(spare({on("a", {8}), on("b", {8})}), 7);
  EXPECT_EQ(spare({on("a", {8}), on("a", {8}), on("b", {8})}), 3);
  EXPECT_EQ(spare({on("a", {2}), on("a", {2}), on("a", {2})}), 0);
  EXPECT_EQ(spare({on("a", {4, 0, 1}), on("a", {4, 0, 2})}), 3);
  EXPECT_EQ(spare({on("a", {32, 6, 1}), on("a", {32, 6, 2})}), 2);
  EXPECT_EQ(spare({on("a", {64, 1}), on("a", {64, 1})}), 0);
}

/// An open TLS connection over a pair of sockets that hold little.
struct HelpedPair {
  explicit HelpedPair(Helpers& helpers) {
    std::array<int, 2> sockets{};
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets.data()), 0);
    const int bytes = 20'000;
    setsockopt(sockets[0], SOL_SOCKET, SO_SNDBUF, &bytes, sizeof bytes);
    writer = encrypt(connection_over(Descriptor::from([&] { return sockets[0]; })), Key{1}, Side::Dialling, 7);
    reader = encrypt(connection_over(Descriptor::from([&] { return sockets[1]; })), Key{1}, Side::Accepting);
    char byte = 0;
    for (std::size_t sent = 0, turn = 0; turn < 100 && read_some(*reader, &byte, 1) != 1; ++turn)
      sent += write_some(*writer, sent == 0 ? "x" : "").value_or(0);
    writer = helpers.take_over(writer, Helpers::Direction::Writing);
    reader = helpers.take_over(reader, Helpers::Direction::Reading);
  }

  std::shared_ptr<Connection> writer;
  std::shared_ptr<Connection> reader;
};

/// A wake-up that is lost fails the test.
void await_ready(pollfd descriptor) {
  std::vector descriptors = {descriptor};
  wait_for_any(descriptors, 60s);
  ASSERT_NE(descriptors.front().revents, 0);
}

/// Stops if writing ends, and returns whether all has left.
bool write_all(Connection& connection, std::string_view text, std::mt19937& random) {
  while (!testing::Test::HasFailure()) {
    const auto taken = write_some(connection, text.substr(0, 1 + random() % (90'000 >> random() % 14)));
    if (!taken) return false;
    text.remove_prefix(*taken);
    const pollfd descriptor = connection.to_poll(false, !text.empty());
    if (text.empty() && connection.held() == 0) return true;
    await_ready(descriptor);
  }
  return false;
}

std::string read_to_the_end(Connection& connection, std::mt19937& random) {
  std::string text;
  while (!testing::Test::HasFailure()) {
    await_ready(connection.to_poll(true, false));
    std::string buffer(1 + random() % (90'000 >> random() % 14), '\0');
    const auto bytes = read_some(connection, buffer.data(), buffer.size());
    if (!bytes) break;
    text.append(buffer, 0, *bytes);
  }
  return text;
}

TEST(Helpers, CarryAnyCutOfTheBytesAndLoseNoneWhenTheWriterCloses) {
  std::mt19937 seeds(4);
  std::string text(1'000'000, '\0');
  for (char& each : text) each = static_cast<char>(seeds());
  for (const auto& [threads, ring_bytes] : {std::pair{1, 999}, {2, 50'000}, {8, 1 << 19}}) {
    Helpers helpers(threads, ring_bytes);
    std::array pairs = {HelpedPair(helpers), HelpedPair(helpers)};
    on_threads(4, [&](int index) {
      std::mt19937 random(index);
      HelpedPair& pair = pairs[index / 2];
      if (index % 2 == 0) {
        EXPECT_TRUE(write_all(*pair.writer, text, random));
        pair.writer = nullptr;
      } else {
        EXPECT_TRUE(read_to_the_end(*pair.reader, random) == text);
        EXPECT_FALSE(pair.reader->is_forged());
      }
    });
  }
}

TEST(Helpers, NeverCallBytesSentThatNobodyTook) {
  std::mt19937 random(5);
  Helpers helpers(2, 100'000);
  HelpedPair pair(helpers);
  const std::string text(1'000'000, 'x');
  EXPECT_EQ(write_some(*pair.writer, text), 100'000);
  pair.reader = nullptr;
  EXPECT_FALSE(write_all(*pair.writer, text, random));
  EXPECT_FALSE(pair.writer->flush());
  EXPECT_GT(pair.writer->held(), 0);
}

TEST(Helpers, PassOnWhatCameBeforeAForgeryAndThenReportIt) {
  std::mt19937 random(6);
  Helpers helpers(2);
  const HelpedPair pair(helpers);
  ASSERT_TRUE(write_all(*pair.writer, "true", random));
  const std::string forged = std::string("\x17\x03\x03\x00\x20", 5) + std::string(32, 'f');
  send_some(*pair.writer->socket(), forged.data(), forged.size());
  EXPECT_EQ(read_to_the_end(*pair.reader, random), "true");
  EXPECT_TRUE(pair.reader->is_forged());
}

struct HelperThreads {
  int count = 0;
  long sleeps = 0;
};

HelperThreads helper_threads() {
  HelperThreads found;
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task")) {
    std::ifstream status(thread.path() / "status");
    std::string word;
    if (!(status >> word >> word) || word != "shoal-helper") continue;
    while (status >> word && word != "voluntary_ctxt_switches:") continue;
    long sleeps = 0;
    status >> sleeps;
    ++found.count;
    found.sleeps += sleeps;
  }
  return found;
}

TEST(Helpers, TakeLongMessagesOfARankWithCoresToSpareAndNoShortOnes) {
  if (core_quota().value_or(6) < 6) GTEST_SKIP() << "the control group's quota leaves no cores to spare";
  struct Case {
    std::array<int, 2> cores;
    bool encrypts;
    int threads;
  };
  // Equal numbers are the same cores, which the two ranks share.
  for (const Case& each : {Case{{6, 6}, true, 4}, {{3, 1}, true, 2}, {{3, 3}, true, 0}, {{6, 6}, false, 0}}) {
    MemoryStore store;
    on_threads(2, [&](int rank) {
      pretended_cores = each.cores[rank];
      const Options options{
          .transport = Transport::Tcp, .interface = "lo", .key_file = "", .streams = 4, .encrypt = each.encrypts};
      Communicator group(store, rank, 2, options_for("ab", rank, options));
      EXPECT_EQ(sum_of_ranks(group, 1000), 3);
      if (rank == 0) {
        EXPECT_EQ(helper_threads().count, 0);
      }
      std::vector<std::int32_t> values(1 << 20);
      const auto add_up = [&](int round) {
        std::iota(values.begin(), values.end(), round);
        group.run(AllReduce{values.data(), values.data(), values.size(), DataType::Int32});
        for (int index = 0; index < std::ssize(values); index += 997) ASSERT_EQ(values[index], 2 * (index + round));
      };
      for (int started = 0, round = 0; round < 5 || started == 0; ++round) {
        ASSERT_LT(round, 1000);
        add_up(round);
        started = helper_threads().count == each.threads ? 1 : 0;
        group.run(AllReduce{&started, &started, 1, DataType::Int32, {ReduceOp::Min}});
      }
      const long before = helper_threads().sleeps;
      for (int round = 0; round < 10; ++round) add_up(round);
      const long after = helper_threads().sleeps;
      EXPECT_GE(after - before, each.threads > 0 ? 10 : 0);
      for (int round = 0; round < 200; ++round) ASSERT_EQ(sum_of_ranks(group, 1000), 3);
      EXPECT_LT(helper_threads().sleeps - after, 50);
      EXPECT_EQ(helper_threads().count, each.threads);
      group.run(Barrier{});
    });
    // The kernel lists a thread for a moment after it has been joined.
    for (int tries = 0; tries < 10'000 && helper_threads().count > 0; ++tries) std::this_thread::sleep_for(1ms);
    EXPECT_EQ(helper_threads().count, 0);
  }
}

}  // namespace
}  // namespace shoal::comm::test
