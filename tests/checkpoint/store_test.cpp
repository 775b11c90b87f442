// Checkpoints in a storage of the user's own, and the end of a process whose last save failed.

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <set>
#include <string>

#include "checkpoint/file_faults.hpp"
#include "checkpoint/format/folder.hpp"
#include "checkpoint/memory_store.hpp"
#include "checkpoint/pretrained.hpp"
#include "checkpoint/scratch.hpp"
#include "checkpoint/small_job.hpp"
#include "shoal/checkpoint/offline.hpp"

namespace shoal::checkpoint {
namespace {

using test::MemoryStore;

TEST(Store, AFailureAtAnyRequestLeavesTheOldCheckpointOrTheNew) {
  const std::string root = MemoryStore::url("run");
  // Whether the request that fails still takes effect, whether all later ones fail too, and whether a thread saves.
  for (int kind = 0; kind < 8; ++kind) {
    std::set<int> outcomes;
    for (int number = 0, requests = 1; number <= requests; ++number) {
      SCOPED_TRACE(c10::str("kind ", kind, ", request ", number));
      MemoryStore& store = MemoryStore::fresh();
      save_version(alone, root, 1);
      requests = 0;
      store.gate = [&](const std::function<void()>& apply) {
        const bool fails = requests == number || (requests > number && (kind & 2) != 0);
        if (!fails || (requests == number && (kind & 1) != 0)) apply();
        ++requests;
        if (fails) throw CheckpointError(CheckpointError::Kind::System, "503");
      };
      const bool failed =
          test::refuses([&] { save_version(alone, root, 2, (kind & 4) != 0); }, CheckpointError::Kind::System, "503");
      store.gate = [](const auto& apply) { apply(); };
      const int version = load_version(root);
      EXPECT_TRUE(failed || version == 2);
      outcomes.insert(version);

      save_version(alone, root, 3);
      EXPECT_EQ(load_version(root), 3);
      EXPECT_EQ(list_folder(root), std::vector{find_checkpoint(root)});
      EXPECT_EQ(store.objects.size(), 2);
    }
    EXPECT_EQ(outcomes, (std::set{1, 2}));
  }
}

TEST(Store, AnEmptyManifestIsNoCommit) {
  MemoryStore& store = MemoryStore::fresh();
  const std::string root = MemoryStore::url("run");
  save_version(alone, root, 1);
  store.objects[root + "/shoal-00000002-0123456789abcdef/manifest.json"] = "";
  EXPECT_EQ(load_version(root), 1);
  save_state(
      alone, root, [] { return versioned_state(alone, 3); }, /*keep_last=*/2);
  const std::vector<std::string> names = list_folder(root);
  ASSERT_EQ(names.size(), 2);
  EXPECT_EQ(load_version(root + '/' + names[0]), 1);
  EXPECT_EQ(load_version(root), 3);
}

TEST(Store, AFileThatIsEmptiedAfterItsUploadIsNoticed) {
  MemoryStore& store = MemoryStore::fresh();
  const std::string root = MemoryStore::url("run");
  save_version(alone, root, 1);
  const std::string old = root + '/' + find_checkpoint(root);
  const auto is_noticed = [&](std::string_view ending, const std::function<void()>& action) {
    store.gate = [&](const std::function<void()>& apply) {
      apply();
      for (auto& [key, contents] : store.objects) {
        if (!key.starts_with(old) && key.ends_with(ending)) contents.clear();
      }
    };
    return test::refuses(action, CheckpointError::Kind::System, "the store has 0 bytes");
  };
  for (const char* ending : {".00000", "manifest.json"}) {
    for (const bool async : {false, true}) {
      EXPECT_TRUE(is_noticed(ending, [&] { save_version(alone, root, 2, async); }));
      EXPECT_EQ(load_version(root), 1);
    }
  }
  EXPECT_TRUE(is_noticed("model.safetensors", [&] { export_checkpoint(root, MemoryStore::url("out")); }));
}

TEST(Store, AnExportIsWrittenToItAndLoadedFromIt) {
  MemoryStore::fresh();
  for (const auto& [version, shard_size] : {std::pair{1, 24}, {2, 48}}) {
    save_version(alone, MemoryStore::url("run"), version);
    export_checkpoint(MemoryStore::url("run"), MemoryStore::url("out"), {true, shard_size});
    EXPECT_EQ(list_folder(MemoryStore::url("out")).size(), version == 1 ? 3 : 1);
    const JobState state = versioned_state(alone, 0);
    load_weights(alone, {{MemoryStore::url("out")}}, {.describe = [&] { return state; }, .install = [] {}});
    for (const LocalTensor& local : state.model) EXPECT_TRUE(local.tensor.eq(version).all().item<bool>());
  }
}

TEST(Store, ASchemeWithoutOneIsRefused) {
  EXPECT_TRUE(test::refuses([] { save_version(alone, "none://run", 1); }, CheckpointError::Kind::Unfit, "register_st"));
}

TEST(Exit, AFailedSaveThatNoOneWaitedForEndsTheProcessWithAnError) {
  const test::Scratch scratch;
  const auto status_after = [&](bool fails, int own_status) {
    std::fflush(nullptr);
    if (const pid_t child = ::fork(); child != 0) {
      int status = 0;
      ::waitpid(child, &status, 0);
      return WEXITSTATUS(status);
    }
    // The operations before this one lock the folder and make the draft.
    test::arm_file_fault(fails ? test::Fault::DiskFull : test::Fault::None, 5);
    start_saving_state(
        alone, scratch / "run", [] { return versioned_state(alone, 2); }, 1);
    std::exit(own_status);  // NOLINT(concurrency-mt-unsafe)
  };
  save_version(alone, scratch / "run", 1);
  EXPECT_EQ(status_after(true, 0), 1);
  EXPECT_EQ(status_after(true, 7), 7);
  EXPECT_EQ(load_version(scratch / "run"), 1);
  EXPECT_EQ(status_after(false, 0), 0);
  EXPECT_EQ(load_version(scratch / "run"), 2);
}

}  // namespace
}  // namespace shoal::checkpoint
