#include <gtest/gtest.h>
#include <torch/torch.h>

#include <cstdio>
#include <fstream>
#include <regex>
#include <set>
#include <string>
#include <tuple>

#include "checkpoint/file_faults.hpp"
#include "checkpoint/format/folder.hpp"
#include "checkpoint/load.hpp"
#include "checkpoint/save.hpp"
#include "checkpoint/scratch.hpp"
#include "support/ranks.hpp"

namespace shoal::checkpoint {
namespace {

using test::Fault;

constexpr int kOld = 1;
constexpr int kNew = 2;
constexpr int kMostOperations = 100;

/// Every element and the document tell the version, so that no mixture can pass for either.
JobState versioned_state(const Ranks& ranks, int version) {
  const std::int64_t count = 6 / ranks.size();
  JobState state{.documents = {{"extra", {std::to_string(version)}}}};
  for (const char* name : {"a", "b"}) {
    state.model.push_back(
        {torch::full({count}, version, torch::kFloat), {{{name}, {6}, {ranks.rank() * count, count}}}, true, true});
  }
  return state;
}

void save_version(const Ranks& ranks, const fs::path& root, int version, bool async = false) {
  const Describe describe = [&] { return versioned_state(ranks, version); };
  async ? start_saving_state(ranks, root, describe, 1)() : save_state(ranks, root, describe, 1);
}

const Ranks alone(nullptr, at::kCPU);

int load_version(const fs::path& root) {
  const JobState state = versioned_state(alone, 0);
  int version = 0;
  load_state(alone, root,
             {.describe = [&] { return state; },
              .accept = [&](const Loaded& loaded) { version = std::stoi(loaded.documents.at("extra").text); },
              .install = [] {}});
  for (const LocalTensor& local : state.model) EXPECT_TRUE(local.tensor.eq(version).all().item<bool>());
  return version;
}

/// An old checkpoint, what a killed save left, and files of the user's that look like Shoal's.
void prepare_root(const fs::path& root) {
  save_version(alone, root, kOld);
  fs::copy(root / "shoal-00000001", root / "shoal-draft-0123456789abcdef");
  fs::create_directory(root / "shoal-notes");
  for (const char* name : {"manifest.json", "shoal-notes/rank-00000.safetensors"}) std::ofstream(root / name) << "mine";
}

void expect_next_save_tidies(const fs::path& root) {
  save_version(alone, root, 3);
  EXPECT_EQ(load_version(root), 3);
  EXPECT_EQ(list_folder(root), (std::vector<std::string>{"manifest.json", find_checkpoint(root), "shoal-notes"}));
  EXPECT_EQ(read_file(root / "shoal-notes/rank-00000.safetensors", 4), "mine");
}

/// The rank that meets the fault, and whether the save is asynchronous.
class EachFileOperation : public testing::TestWithParam<std::tuple<int, bool>> {
 protected:
  static int victim() { return std::get<0>(GetParam()); }

  static void save_with_fault(const Group& world, const fs::path& root, Fault fault, int number) {
    world.barrier();
    if (world.rank() == victim()) test::arm_file_fault(fault, number);
    save_version({world.backend(), at::kCPU}, root, kNew, std::get<1>(GetParam()));
  }
};

TEST_P(EachFileOperation, AKillLeavesTheOldCheckpointOrTheNew) {
  std::set<int> outcomes;
  int number = 0;
  for (; number == 0 || test::file_fault_struck(); ++number) {
    ASSERT_LT(number, kMostOperations);
    const test::Scratch scratch;
    prepare_root(scratch / "run");
    const auto body = [&](const Group& world) {
      try {
        save_with_fault(world, scratch / "run", Fault::Kill, number);
      } catch (const c10::DistBackendError&) {
        EXPECT_TRUE(test::file_fault_struck());
      }
    };
    test::run_ranks(2, body, {.doomed = {victim()}});
    SCOPED_TRACE("killed at the last of: " + test::file_operations());
    outcomes.insert(load_version(scratch / "run"));
    expect_next_save_tidies(scratch / "run");
  }
  EXPECT_EQ(outcomes, (std::set{kOld, kNew}));
  EXPECT_GT(number, victim() == 0 ? 20 : 4);
  std::printf("killed at each of %d operations\n", number - 1);
}

TEST_P(EachFileOperation, AFullDiskFailsAllRanksAndKeepsTheOldCheckpoint) {
  const test::Scratch scratch;
  test::run_ranks(2, [&](const Group& world) {
    int failures = 0;
    for (int number = 0; number < kMostOperations; ++number) {
      const fs::path root = scratch / std::to_string(number);
      if (world.rank() == 0) prepare_root(root);
      bool failed = false;
      try {
        save_with_fault(world, root, Fault::DiskFull, number);
      } catch (const CheckpointError& error) {
        failed = true;
        const std::regex message("rank " + std::to_string(victim()) + ": cannot .*: No space left on device");
        EXPECT_TRUE(std::regex_match(error.what(), message)) << error.what();
      }
      test::disarm_file_fault();
      failures += failed ? 1 : 0;
      // Each rank checks what it was told against the disk. Only tidying may fail without failing the save.
      EXPECT_EQ(load_version(root), failed ? kOld : kNew) << test::file_operations();
      const bool struck = test::file_fault_struck();
      world.barrier();
      if (world.rank() == 0) expect_next_save_tidies(root);
      if (!struck) break;
    }
    EXPECT_GE(failures, 4);
  });
}

INSTANTIATE_TEST_SUITE_P(Checkpoint, EachFileOperation, testing::Combine(testing::Values(0, 1), testing::Bool()));

TEST(Durability, AllIsFlushedBeforeTheRenameAndTheRenameBeforeAnyDeletion) {
  const test::Scratch scratch;
  save_version(alone, scratch / "run", kOld);
  test::arm_file_fault(Fault::None, 0);
  save_version(alone, scratch / "run", kNew);
  test::disarm_file_fault();
  const std::regex order(
      "mkdir fsync create (write )+fsync (unlink )*create write fsync fsync rename fsync (unlink )+rmdir ");
  EXPECT_TRUE(std::regex_match(test::file_operations(), order)) << test::file_operations();
}

}  // namespace
}  // namespace shoal::checkpoint
