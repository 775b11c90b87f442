// Key files, TLS connections, and jobs whose ranks differ in their keys.

#include "comm/transport/tls/encryption.hpp"

#include <unistd.h>

#include <random>

#include "comm/settings.hpp"
#include "comm/transport/tls/identity.hpp"
#include "job.hpp"
#include "key_file.hpp"
#include "pipes.hpp"

namespace shoal::comm::test {
namespace {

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
  const auto expect_refusal = [](const std::string& path, const std::string& reason, const char* remedy = "umask 077") {
    MemoryStore store;
    try {
      const Communicator alone(store, 0, 1, {.key_file = path, .encrypt = true});
      ADD_FAILURE() << "accepted a file that " << reason;
    } catch (const std::invalid_argument& error) {
      const std::string message = error.what();
      EXPECT_TRUE(message.find(reason) != std::string::npos && message.find(remedy) != std::string::npos) << message;
    }
  };
  expect_refusal(KeyFile("").path(), "is empty");
  expect_refusal(KeyFile(std::string(40, '\n')).path(), "is empty");
  expect_refusal(KeyFile(std::string(31, 'k') + "\r\n").path(), "is shorter");
  expect_refusal(KeyFile(std::string(20'000, 'k')).path(), "is longer");
  expect_refusal(KeyFile(kGoodKey, 0604).path(), "is open to other users (mode 0604)", "defaultMode: 0440");
  expect_refusal(KeyFile(kGoodKey, 0660).path(), "is open to other users", "chmod 600");
  const KeyFile users(kGoodKey, 0640);
  ASSERT_EQ(chown(users.path().c_str(), geteuid() == 0 ? 65534 : geteuid(), -1), 0);
  expect_refusal(users.path(), "is open to other users", "chmod 600");
  expect_refusal(std::filesystem::temp_directory_path(), "is not a regular file", "the file inside");
  expect_refusal(KeyFile(kGoodKey).path() + "-absent", "No such file", "Check the path");
}

TEST(KeyFiles, AreReadOnceSoThatAJobOutlivesAChangeOfThem) {
  std::optional<KeyFile> file(kGoodKey);
  const std::string path = file->path();
  const Key key = read_key(path);
  EXPECT_EQ(key_from(path), key);
  std::ofstream(path) << kGoodKey << "!";
  EXPECT_NE(read_key(path), key);
  EXPECT_EQ(key_from(path), key);
  file.reset();
  EXPECT_EQ(key_from(path), key);
}

TEST(KeyFiles, MayBeRootsAndOpenToAGroupAsAKubernetesSecretIs) {
  if (geteuid() != 0) GTEST_SKIP() << "needs root";
  EXPECT_EQ(read_key(KeyFile(kGoodKey, 0440).path()), read_key(KeyFile(kGoodKey).path()));
}

/// Sends `text` through TLS, and lets `meddle` at the sealed bytes on their way. Returns what was read.
std::string carry(
    const std::string& text, std::mt19937& random, bool& forged,
    const std::function<void(Pipe&)>& meddle = [](Pipe&) {}) {
  Pipe there;
  Pipe back;
  const auto sender = encrypt(std::make_unique<PipeEnd>(back, there, random), Key{1}, Side::Dialling, 5);
  const auto receiver = encrypt(std::make_unique<PipeEnd>(there, back, random), Key{1}, Side::Accepting);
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

/// A session that OpenSSL makes with its own defaults, buffers and changes of key.
class StockTls {
 public:
  explicit StockTls(Side side) {
    ssl_.set_ciphers(context_, "TLS_AES_128_GCM_SHA256");
    ssl_.set_tickets(context_, 0);
    session_.reset(ssl_.new_session(context_));
    call<void>(
        "SSL_set_psk_client_callback", session_.get(),
        +[](void*, const char*, char* identity, unsigned, unsigned char* key, unsigned) {
          std::ranges::copy("shoal", identity);
          return give_key(key);
        });
    call<void>(
        "SSL_set_psk_server_callback", session_.get(),
        +[](void*, const char*, unsigned char* key, unsigned) { return give_key(key); });
    ssl_.set_bio(session_.get(), in_, out_);
    (side == Side::Dialling ? ssl_.be_client : ssl_.be_server)(session_.get());
  }
  ~StockTls() { call<void>("SSL_CTX_free", context_); }
  StockTls(const StockTls&) = delete;
  StockTls& operator=(const StockTls&) = delete;

  /// Sends back, under a new key each time, all that has come.
  void echo(Pipe& in, Pipe& out) {
    call("BIO_write", in_, in.bytes.data(), static_cast<int>(in.bytes.size()));
    in.bytes.clear();
    std::array<char, 20'000> buffer{};
    for (int got = 0; (got = call("SSL_read", session_.get(), buffer.data(), int{buffer.size()})) > 0;) {
      EXPECT_EQ(call("SSL_key_update", session_.get(), 0), 1);
      EXPECT_EQ(call("SSL_write", session_.get(), buffer.data(), got), got);
    }
    for (int got = 0; (got = call("BIO_read", out_, buffer.data(), int{buffer.size()})) > 0;)
      out.bytes.append(buffer.data(), got);
  }

 private:
  static unsigned give_key(unsigned char* key) {
    std::ranges::copy(Key{1}, key);
    return sizeof(Key);
  }

  template <class Result = int, class... Arguments>
  Result call(const char* name, Arguments... arguments) const {
    Result (*function)(Arguments...) = ssl_.library[name];
    return function(arguments...);
  }

  const openssl::Api& ssl_ = openssl::api();
  openssl::Context* context_ = ssl_.new_context(ssl_.tls_method());
  openssl::Bio* in_ = ssl_.new_bio(call<openssl::BioMethod*>("BIO_s_mem"));
  openssl::Bio* out_ = ssl_.new_bio(call<openssl::BioMethod*>("BIO_s_mem"));
  openssl::Owned<openssl::Session> session_;
};

TEST(Tls, TalksToAStockSessionThroughChangesOfKeyInBothDirections) {
  std::mt19937 random(7);
  const std::string text = random_text(random);
  for (const Side side : {Side::Dialling, Side::Accepting}) {
    Pipe there;
    Pipe back;
    const auto ours = encrypt(std::make_unique<PipeEnd>(back, there, random), Key{1}, side, 3);
    StockTls stock(side == Side::Dialling ? Side::Accepting : Side::Dialling);
    std::string echoed;
    std::string_view rest = text;
    for (int turn = 0; turn < 2000 && echoed.size() < text.size(); ++turn) {
      rest.remove_prefix(write_some(*ours, rest.substr(0, random() % (40'000 >> random() % 12))).value_or(0));
      stock.echo(there, back);
      std::string buffer(1 + random() % 30'000, '\0');
      echoed.append(buffer, 0, read_some(*ours, buffer.data(), buffer.size()).value_or(0));
    }
    EXPECT_TRUE(echoed == text);
  }
}

TEST(Tls, PutsSmallPiecesInOneRecordAndManyRecordsInOneWrite) {
  struct Counter : PipeEnd {
    using PipeEnd::PipeEnd;
    std::optional<std::size_t> write(std::span<const iovec> pieces) override {
      offered.push_back(pieces.front().iov_len);
      return takes_all ? pieces.front().iov_len : PipeEnd::write(pieces);
    }
    bool takes_all = false;
    std::vector<std::size_t> offered;
  };
  std::mt19937 random(8);
  Pipe there;
  Pipe back;
  auto owned = std::make_unique<Counter>(back, there, random);
  Counter& counter = *owned;
  const auto sender = encrypt(std::move(owned), Key{1}, Side::Dialling, 46);
  const auto receiver = encrypt(std::make_unique<PipeEnd>(there, back, random), Key{1}, Side::Accepting);
  std::string text(30 << 14, 'x');
  for (std::size_t sent = 0, turn = 0; read_some(*receiver, text.data(), 1) != 1; ++turn) {
    ASSERT_LT(turn, 200);
    sent += write_some(*sender, sent == 0 ? "x" : "").value_or(0);
  }
  counter.takes_all = true;
  counter.offered.clear();
  EXPECT_EQ(sender->write(std::vector(50, iovec{text.data(), 10})), 500);
  EXPECT_EQ(write_some(*sender, text), text.size());
  EXPECT_EQ(write_some(*sender, text), text.size());
  // By RFC 8446, a record adds 22 bytes, and a change of key is one with 5. That comes after 46 records.
  constexpr std::size_t kBatch = std::size_t{15} * (16384 + 22);
  EXPECT_EQ(counter.offered, (std::vector<std::size_t>{500 + 22, kBatch, kBatch, kBatch + 27, kBatch}));
}

TEST(Tls, CarriesNothingUnlessEachSideKnowsTheOther) {
  const auto first = std::make_shared<Identity>();
  const auto second = std::make_shared<Identity>();
  const auto stranger = std::make_shared<Identity>();
  const auto knowing = [](const auto& own, const auto& other) {
    return Certified{own, [other](const std::string& fingerprint) { return fingerprint == other->fingerprint(); }};
  };
  // The bytes that arrive at either side.
  const auto exchange = [](const Proof& dialling, const Proof& accepting) {
    std::mt19937 random(9);
    Pipe there;
    Pipe back;
    const std::array ends = {encrypt(std::make_unique<PipeEnd>(back, there, random), dialling, Side::Dialling),
                             encrypt(std::make_unique<PipeEnd>(there, back, random), accepting, Side::Accepting)};
    std::size_t arrived = 0;
    for (int turn = 0; turn < 200; ++turn) {
      char byte = 0;
      write_some(*ends[turn % 2], "x");
      arrived += read_some(*ends[turn % 2], &byte, 1).value_or(0);
    }
    return arrived;
  };
  EXPECT_GT(exchange(knowing(first, second), knowing(second, first)), 0);
  EXPECT_EQ(exchange(knowing(stranger, second), knowing(second, first)), 0);
  EXPECT_EQ(exchange(knowing(first, second), knowing(stranger, first)), 0);
  EXPECT_EQ(exchange(Key{1}, knowing(second, first)), 0);
  EXPECT_EQ(exchange(knowing(first, second), Key{1}), 0);
  EXPECT_EQ(exchange(Key{1}, Key{2}), 0);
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
      const Options options{.group = {.timeout = 3s}, .key_file = cases[index][rank == 2 ? 1 : 0], .encrypt = true};
      const auto error = error_of([&] { Communicator(store, rank, 3, options_for("abc", rank, options)); });
      if (rank == 2) expect_report(error, ErrorKind::Mismatch, {2, 0}, {cases[index][2], "SHOAL_KEY_FILE"});
      if (rank == 2) return;
      // With a key file, rank 0 goes on waiting for a rank that has it.
      if (cases[index][0].empty()) return expect_report(error, ErrorKind::Mismatch, {2, 0}, {cases[index][2]});
      expect_report(error, ErrorKind::Timeout, {2}, {cases[index][2], "was refused"});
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
          {.key_file = file.path(), .encrypt = true});
  const std::string stored = store.try_get("shoal/invitation").value_or("");
  EXPECT_FALSE(stored.empty());
  EXPECT_EQ(stored.find(kGoodKey, 0, 8), std::string::npos);
  EXPECT_EQ(stored.find(reinterpret_cast<const char*>(key.data()), 0, 8), std::string::npos);
}

}  // namespace
}  // namespace shoal::comm::test
