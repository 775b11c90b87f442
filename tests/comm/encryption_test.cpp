// Key files, TLS connections, and jobs whose ranks differ in their keys.

#include "comm/transport/tls/encryption.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <random>

#include "job.hpp"
#include "pipes.hpp"

namespace shoal::comm::test {
namespace {

constexpr const char* kGoodKey = "0123456789abcdefghijklmnopqrstuvwxyz";

class KeyFile {
 public:
  explicit KeyFile(const std::string& text, mode_t mode = 0600) {
    close(mkstemp(path_.data()));
    std::ofstream(path_, std::ios::binary) << text;
    chmod(path_.c_str(), mode);
  }
  ~KeyFile() { unlink(path_.c_str()); }
  KeyFile(const KeyFile&) = delete;
  KeyFile& operator=(const KeyFile&) = delete;
  const std::string& path() const { return path_; }

 private:
  std::string path_ = std::filesystem::temp_directory_path() / "shoal-key-XXXXXX";
};

TEST(KeyFiles, MeanTheSameHoweverAnEditorSavedThem) {
  const std::string text = kGoodKey;
  const Key key = read_key(KeyFile(text).path());
  // From sha256sum.
  EXPECT_EQ(key[0] << 24 | key[1] << 16 | key[30] << 8 | key[31], 0x74e75e33);
  for (const std::string& saved : {text + "\n", text + "\r\n", text + "\r", text + " \n\n", "\xef\xbb\xbf" + text})
    EXPECT_EQ(read_key(KeyFile(saved, 0400).path()), key);
  EXPECT_NE(read_key(KeyFile(text + "\nmore").path()), key);
}

TEST(KeyFiles, ThatAreNoGoodAreRefusedWithTheRemedy) {
  const auto expect_refusal = [](const std::string& path, const std::string& reason) {
    MemoryStore store;
    try {
      const Communicator alone(store, 0, 1, {.key_file = path});
      ADD_FAILURE() << "accepted a file that " << reason;
    } catch (const std::invalid_argument& error) {
      const std::string message = error.what();
      EXPECT_TRUE(message.find(reason) != std::string::npos && message.find("umask 077") != std::string::npos)
          << message;
    }
  };
  expect_refusal(KeyFile("").path(), "is empty");
  expect_refusal(KeyFile(std::string(40, '\n')).path(), "is empty");
  expect_refusal(KeyFile(std::string(31, 'k') + "\r\n").path(), "is shorter");
  expect_refusal(KeyFile(std::string(20'000, 'k')).path(), "is longer");
  expect_refusal(KeyFile(kGoodKey, 0604).path(), "is open to other users");
  expect_refusal(KeyFile(kGoodKey, 0640).path(), "is open to other users");
  expect_refusal(std::filesystem::temp_directory_path(), "is not a regular file");
  expect_refusal(KeyFile(kGoodKey).path() + "-absent", "No such file");
}

/// Sends `text` through TLS, and lets `meddle` at the sealed bytes on their way. Returns what was read.
std::string carry(
    const std::string& text, std::mt19937& random, bool& forged,
    const std::function<void(Pipe&)>& meddle = [](Pipe&) {}) {
  Pipe there;
  Pipe back;
  const auto sender = encrypt(std::make_unique<PipeEnd>(back, there, random), {1}, Side::Dialling, 5);
  const auto receiver = encrypt(std::make_unique<PipeEnd>(there, back, random), {1}, Side::Accepting);
  std::string received;
  std::string_view rest = text;
  for (int turn = 0; turn < 2000 && received.size() < text.size() && !receiver->is_forged(); ++turn) {
    std::vector<iovec> pieces;
    for (std::size_t at = 0; at < rest.size() && pieces.size() < 4; at += pieces.back().iov_len)
      pieces.push_back(
          {const_cast<char*>(&rest[at]), std::min(rest.size() - at, 1 + random() % (40'000 >> random() % 12))});
    rest.remove_prefix(sender->write(pieces).value_or(0));
    sender->flush();
    meddle(there);
    std::string buffer(1 + random() % 50'000, '\0');
    received.append(buffer, 0, read_some(*receiver, buffer.data(), buffer.size()).value_or(0));
    receiver->flush();
    EXPECT_TRUE(sender->held() > 0 || !rest.empty() || there.written > text.size());
  }
  forged = receiver->is_forged();
  return received;
}

std::string random_text(std::mt19937& random) {
  std::string text(200'000, '\0');
  for (char& each : text) each = static_cast<char>('a' + random() % 26);
  return text;
}

TEST(Tls, CarriesAnyCutOfTheBytesThroughChangesOfKeyAndShowsNone) {
  std::mt19937 random(5);
  const std::string text = random_text(random);
  for (int trial = 0; trial < 10; ++trial) {
    bool forged = true;
    const auto look = [&](Pipe& pipe) { EXPECT_EQ(pipe.bytes.find(text.substr(trial * 1000, 12)), std::string::npos); };
    EXPECT_TRUE(carry(text, random, forged, look) == text);
    EXPECT_FALSE(forged);
  }
}

TEST(Tls, NeverYieldsAByteThatWasAlteredOrReplayed) {
  std::mt19937 random(6);
  const std::string text = random_text(random);
  for (int trial = 0; trial < 40; ++trial) {
    bool forged = false;
    bool done = false;
    const std::size_t after = 1000 + random() % 50'000;
    const std::string received = carry(text, random, forged, [&](Pipe& pipe) {
      if (pipe.bytes.empty() || pipe.written < after || std::exchange(done, true)) return;
      if (trial % 2 == 0) pipe.bytes[random() % pipe.bytes.size()] ^= static_cast<char>(1 << random() % 8);
      if (trial % 2 == 1) pipe.bytes += pipe.bytes;
    });
    EXPECT_TRUE(forged) << "trial " << trial;
    EXPECT_TRUE(text.starts_with(received) && received.size() < text.size());
  }
}

TEST(Keys, ARankWithAnotherOrNoneIsRefusedAndToldWhy) {
  const KeyFile ours(kGoodKey);
  const KeyFile theirs(std::string(kGoodKey) + "!");
  const std::vector<std::array<std::string, 3>> cases = {{ours.path(), theirs.path(), "has another key than rank 0"},
                                                         {ours.path(), "", "has no key, but rank 0 has one"},
                                                         {"", ours.path(), "has a key, but rank 0 has none"}};
  on_threads(3, [&](int index) {
    MemoryStore store;
    on_threads(3, [&](int rank) {
      const Options options{.group = {.timeout = 3s}, .key_file = cases[index][rank == 2 ? 1 : 0]};
      const auto error = error_of([&] { Communicator(store, rank, 3, options_for("abc", rank, options)); });
      if (rank == 2) expect_report(error, ErrorKind::Mismatch, {2, 0}, {cases[index][2], "SHOAL_KEY_FILE"});
      if (rank != 2) expect_report(error, ErrorKind::Timeout, {2}, {"key", "was refused"});
    });
  });
}

TEST(Keys, PassToASubgroupWithConnectionsOfItsOwnAndNeverToTheStore) {
  const KeyFile file(kGoodKey);
  const Key key = read_key(file.path());
  MemoryStore store;
  run_job("ab",
          [&](Communicator& world) {
            const auto part = world.split({0, 1}, store, options_for("ab", world.rank()));
            EXPECT_EQ(part->describe().encryption, "TLS 1.3");
            EXPECT_EQ(sum_of_ranks(*part, 100'000), 3);
          },
          {.key_file = file.path()});
  const std::string stored = store.try_get("shoal/invitation").value_or("");
  EXPECT_FALSE(stored.empty());
  EXPECT_EQ(stored.find(kGoodKey, 0, 8), std::string::npos);
  EXPECT_EQ(stored.find(reinterpret_cast<const char*>(key.data()), 0, 8), std::string::npos);
}

}  // namespace
}  // namespace shoal::comm::test
