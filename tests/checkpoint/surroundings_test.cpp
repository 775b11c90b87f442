// Checkpoints on a file system that remembers what it did not find, and on a terminal.

#include <fcntl.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <regex>
#include <string>
#include <vector>

#include "checkpoint/draft.hpp"
#include "checkpoint/file_faults.hpp"
#include "checkpoint/pretrained.hpp"
#include "checkpoint/scratch.hpp"
#include "checkpoint/small_job.hpp"
#include "checkpoint/stale_names.hpp"
#include "shoal/checkpoint/offline.hpp"
#include "support/ranks.hpp"

namespace shoal::checkpoint {
namespace {

TEST(StaleNames, TheLeaderSeesAReceiptThatComesAfterItsFirstLook) {
  const test::Scratch scratch;
  test::run_ranks(2, [&](const Group& world) {
    test::remember_absences(scratch / "", test::kForEver);
    const Ranks ranks(world.backend(), at::kCPU);
    Draft draft(
        ranks, scratch / "run", [&] { return versioned_state(ranks, 1); }, 1, /*copy=*/true);
    std::vector<std::string> receipts;
    for (int writer = 0; writer < 2; ++writer) {
      if (world.rank() == writer) draft.post_receipt(draft.write(false));
      world.barrier();
      EXPECT_TRUE(!ranks.leads() || draft.collect_receipts(receipts) == (writer == 1));
      world.barrier();
    }
    draft.commit(receipts);
    for (int version = 1; version < 4; ++version) {
      EXPECT_EQ(load_version(scratch / "run", ranks), version);
      save_version(ranks, scratch / "run", version + 1, /*async=*/version % 2 == 0);
    }
    EXPECT_EQ(test::stale_answers(), 0);
  });
}

TEST(StaleNames, WhatAHostLookedForTooEarlyIsStillFound) {
  const test::Scratch scratch;
  test::run_ranks(2, [&](const Group& world) {
    test::remember_absences(scratch / "", 12);
    const Ranks ranks(world.backend(), at::kCPU);
    const auto no_checkpoint_in = [&](const char* name) {
      return test::refuses([&] { load_version(scratch / name); }, CheckpointError::Kind::NotFound, "no checkpoint");
    };
    // As a script does that asks whether it should resume.
    EXPECT_TRUE(no_checkpoint_in("run"));
    EXPECT_TRUE(no_checkpoint_in("other"));
    EXPECT_FALSE(fs::exists(scratch / "out"));
    world.barrier();
    save_version(ranks, scratch / "run", 1);

    if (world.rank() == 1) save_version(alone, scratch / "other", 2);
    if (world.rank() == 1) export_checkpoint(scratch / "other", scratch / "out");
    world.barrier();
    EXPECT_EQ(load_version(scratch / "other", ranks), 2);
    const JobState state = versioned_state(ranks, 0);
    load_weights(ranks, {{scratch / "out"}}, {.describe = [&] { return state; }, .install = [] {}});
    EXPECT_TRUE(state.model[1].tensor.eq(2).all().item<bool>());
    EXPECT_GT(test::stale_answers(), 0);
  });
}

/// What `action` writes to standard error, if that is the other end of `reader`.
std::string written_by(int reader, int writer, const std::function<void()>& action) {
  const std::array kept{::dup(STDOUT_FILENO), ::dup(STDERR_FILENO)};
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) ::dup2(writer, stream);
  action();
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) ::dup2(kept[stream - 1], stream);
  EXPECT_EQ(::write(writer, "$", 1), 1);
  std::string text;
  for (char next = 0; ::read(reader, &next, 1) == 1 && next != '$';) text += next;
  return text;
}

TEST(Progress, LongTasksShowALineOnATerminalAndNothingElsewhere) {
  const test::Scratch scratch;
  test::run_processes(1, [&](int) {
    const int screen = ::posix_openpt(O_RDWR | O_NOCTTY);
    ASSERT_TRUE(screen >= 0 && ::unlockpt(screen) == 0);
    const int terminal = ::open(::ptsname(screen), O_RDWR | O_NOCTTY);
    const JobState state = versioned_state(alone, 1, 1 << 20);
    const LoadSteps steps{.describe = [&] { return state; }, .accept = [](const Loaded&) {}, .install = [] {}};
    const std::vector<std::pair<std::string, std::function<void()>>> tasks{
        {"saving a checkpoint", [&] { save_state(alone, scratch / "run", steps.describe, 1); }},
        {"verifying a checkpoint", [&] { load_state(alone, scratch / "run", steps); }},
        {"exporting", [&] { export_checkpoint(scratch / "run", scratch / "out"); }},
        {"loading pretrained weights", [&] { load_weights(alone, {{scratch / "out"}}, steps); }}};
    for (const auto& [title, task] : tasks) {
      test::stall_next_transfer();
      const std::string shown = written_by(screen, terminal, task);
      EXPECT_TRUE(std::regex_search(shown, std::regex("^\rshoal: " + title + R"(: \d+% \(\d of 8 MiB\))"))) << shown;
      EXPECT_TRUE(std::regex_search(shown, std::regex("\r {20,}\r$"))) << shown;
    }
    std::array<int, 2> pipe{};
    ASSERT_EQ(::pipe(pipe.data()), 0);
    test::stall_next_transfer();
    EXPECT_EQ(written_by(pipe[0], pipe[1], tasks[0].second), "");
  });
}

}  // namespace
}  // namespace shoal::checkpoint
