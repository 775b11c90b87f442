// Who gets into a group, and what its store gives away.

#include "comm/net/startup/admission.hpp"

#include "comm/net/startup/startup.hpp"
#include "job.hpp"
#include "key_file.hpp"

namespace shoal::comm::test {
namespace {

/// Keeps all that anyone could have read. Its writes can be made to go nowhere, or its reads to come from another.
struct ViewOfStore final : Store {
  ViewOfStore(Store& read, Store& written) : read(read), written(written) {}

  void set(const std::string& key, const std::string& value) override {
    seen += key + value;
    written.set(key, value);
  }
  std::optional<std::string> try_get(const std::string& key) override { return read.try_get(key); }

  Store& read;
  Store& written;
  std::string seen;
};

Options with_own_keys(Options options = {}) {
  options.key_file = "";
  options.encrypt = true;
  return options;
}

TEST(Admission, NothingInTheStoreIsACredential) {
  MemoryStore store;
  std::array<std::string, 3> seen;
  std::array<Credentials, 3> credentials;
  on_threads(3, [&](int rank) {
    ViewOfStore view(store, store);
    const Settings settings(rank, 3, options_for("abb", rank, with_own_keys()));
    credentials[rank] = meet(view, settings, 60s, [](int /*awaited*/) {}).roster.credentials;
    seen[rank] = view.seen;
  });
  const Key key = credentials[0].key.value_or(Key{});
  EXPECT_NE(key, Key{});
  for (int rank = 0; rank < 3; ++rank) {
    EXPECT_TRUE(credentials[rank].key == key && credentials[rank].secret == credentials[0].secret);
    EXPECT_EQ(seen[rank].find(reinterpret_cast<const char*>(key.data()), 0, 8), std::string::npos);
    EXPECT_EQ(seen[rank].find(reinterpret_cast<const char*>(credentials[0].secret.data()), 0, 8), std::string::npos);
  }
}

TEST(Admission, AReaderOfTheStoreCannotJoinAndTheJobDoesNotNotice) {
  MemoryStore store;
  on_threads(2, [&](int rank) {
    if (rank == 1) {
      MemoryStore nowhere;
      ViewOfStore reader(store, nowhere);
      const Options options = options_for("ab", 1, with_own_keys({.group = {.timeout = 1s}}));
      expect_report(error_of([&] { Communicator(reader, 1, 2, options); }), ErrorKind::Timeout, {0});
    }
    Communicator group(store, rank, 2, options_for("ab", rank, with_own_keys()));
    EXPECT_EQ(sum_of_ranks(group), 3);
  });
}

TEST(Admission, ARankJoinsNoRootWhoseFingerprintIsNotInTheStore) {
  MemoryStore store;
  struct Forgetful final : Store {
    explicit Forgetful(Store& store) : store(store) {}
    void set(const std::string& key, const std::string& value) override {
      if (key == "shoal/invitation") store.set(key, value);
    }
    std::optional<std::string> try_get(const std::string& key) override { return store.try_get(key); }
    Store& store;
  } roots(store);
  on_threads(2, [&](int rank) {
    const Options options = options_for("ab", rank, with_own_keys({.group = {.timeout = 1s}}));
    const auto error =
        error_of([&] { Communicator(rank == 0 ? static_cast<Store&>(roots) : store, rank, 2, options); });
    EXPECT_TRUE(error && error->kind() == ErrorKind::Timeout);
  });
}

TEST(Admission, InTheClearAReaderOfTheStoreIsLetIn) {
  MemoryStore store;
  MemoryStore nowhere;
  ViewOfStore reader(store, nowhere);
  on_threads(2, [&](int rank) {
    const Options options = options_for("ab", rank, {.key_file = "", .encrypt = false});
    Communicator group(rank == 0 ? static_cast<Store&>(store) : reader, rank, 2, options);
    EXPECT_EQ(sum_of_ranks(group), 3);
  });
}

TEST(Admission, AWriterOfTheStoreCannotJoinAJobThatHasAKeyFile) {
  const KeyFile ours(kGoodKey);
  const KeyFile theirs(std::string(kGoodKey) + "!");
  MemoryStore store;
  on_threads(2, [&](int rank) {
    for (const std::string& path : rank == 1 ? std::vector{theirs.path(), std::string()} : std::vector<std::string>()) {
      const Options options = options_for("aa", 1, {.group = {.timeout = 2s}, .key_file = path, .encrypt = true});
      expect_report(error_of([&] { Communicator(store, 1, 2, options); }), ErrorKind::Mismatch, {1, 0}, {"key"});
    }
    Communicator group(store, rank, 2, options_for("aa", rank, {.key_file = ours.path(), .encrypt = true}));
    EXPECT_EQ(sum_of_ranks(group), 3);
  });
}

TEST(Admission, RanksThatDisagreeOnEncryptionAllFailWithTheRemedy) {
  for (const char* layout : {"aa", "ab"}) {
    for (const int clear : {0, 1}) {
      MemoryStore store;
      on_threads(2, [&](int rank) {
        const Options options = options_for(layout, rank, {.key_file = "", .encrypt = rank != clear});
        expect_report(error_of([&] { Communicator(store, rank, 2, options); }), ErrorKind::Mismatch, {1, 0},
                      {"rank " + std::to_string(clear) + " has SHOAL_ENCRYPT=0", "the same SHOAL_ENCRYPT"});
      });
    }
  }
}

TEST(Admission, AnEarlierGroupsOtherSettingsDoNoHarm) {
  MemoryStore store;
  on_threads(2, [&](int rank) {
    Communicator first(store, rank, 2, options_for("ab", rank, with_own_keys()));
    if (rank == 0) std::this_thread::sleep_for(1200ms);
    Communicator second(store, rank, 2, options_for("ab", rank, {.key_file = "", .encrypt = false}));
    EXPECT_EQ(sum_of_ranks(first) + sum_of_ranks(second), 6);
    EXPECT_EQ(second.describe().encryption, "");
  });
}

TEST(Admission, GroupsThatAStoreCrossesNeverAddEachOthersValues) {
  /// Has one value, whatever the key.
  struct Crossed final : Store {
    Crossed(Store& read, Store& written) : read(read), written(written) {}
    void set(const std::string& /*key*/, const std::string& value) override { written.set("", value); }
    std::optional<std::string> try_get(const std::string& /*key*/) override { return read.try_get(""); }
    Store& read;
    Store& written;
  };
  const KeyFile file(kGoodKey);
  for (const bool by_members : {false, true}) {
    std::array<MemoryStore, 2> stores;
    on_threads(4, [&](int seat) {
      const int pair = seat / 2;
      Crossed store(stores[1 - pair], stores[pair]);
      Options options = options_for("ab", seat % 2, {.key_file = file.path(), .encrypt = true});
      if (by_members) options.names = {2 * pair, 2 * pair + 1};
      if (!by_members) options.group.name = "pair" + std::to_string(pair);
      Communicator group(store, seat % 2, 2, options);
      const auto part = group.split({0, 1});
      for (Communicator* each : {&group, part.get()}) {
        const auto error = error_of([&] { sum_of_ranks(*each); });
        ASSERT_TRUE(error);
        EXPECT_EQ(error->kind(), ErrorKind::Mismatch);
        EXPECT_NE(std::string(error->what()).find(by_members ? "other members" : "'pair0'"), std::string::npos);
      }
    });
  }
}

TEST(Settings, AClearJobWithAKeyFileIsRefused) {
  const KeyFile file(kGoodKey);
  EXPECT_THROW(Settings(0, 1, {.key_file = file.path(), .encrypt = false}), std::invalid_argument);
  const Settings keyed(0, 1, {.key_file = file.path(), .encrypt = true});
  EXPECT_THROW(Settings(0, 1, {.encrypt = false}, &keyed), std::invalid_argument);
  const Settings clear(0, 1, {.key_file = "", .encrypt = false});
  EXPECT_FALSE(Settings(0, 1, {}, &clear).encrypts);
  EXPECT_TRUE(Settings(0, 1, {.key_file = file.path()}, &clear).encrypts);
}

TEST(Settings, AnUnknownVariableIsGivenTheNearestName) {
  for (const auto& [typed, meant] : {std::pair{"SHOAL_KEYFILE", "SHOAL_KEY_FILE"},
                                     {"SHOAL_KEY", "SHOAL_KEY_FILE"},
                                     {"SHOAL_IFNAME", "SHOAL_SOCKET_IFNAME"},
                                     {"SHOAL_ENCRYPTION", "SHOAL_ENCRYPT"},
                                     {"SHOAL_SOCKET_IFACE", "SHOAL_SOCKET_IFNAME"}}) {
    EXPECT_TRUE(warning_about_variable(typed).ends_with(std::string(meant) + ".")) << warning_about_variable(typed);
    EXPECT_EQ(warning_about_variable(meant), "");
  }
  EXPECT_EQ(warning_about_variable("SHOALS"), "");
}

}  // namespace
}  // namespace shoal::comm::test
