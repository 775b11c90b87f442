// A folder that a job on another host has locked.

#include "checkpoint/format/lock.hpp"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/file.h>
#include <unistd.h>

#include <chrono>
#include <future>
#include <string>

#include "checkpoint/memory_store.hpp"
#include "checkpoint/scratch.hpp"

namespace shoal::checkpoint {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kOtherHost = "7 another-boot 1 another-host 0\n";

/// Holds the kernel's lock as an NFS server does for that host, until the result is closed.
int lock_as_other_host(const fs::path& root) {
  write_file(root / ".shoal-lock", kOtherHost);
  const int file = ::open((root / ".shoal-lock").c_str(), O_RDWR | O_CLOEXEC);
  EXPECT_EQ(::flock(file, LOCK_EX), 0);
  return file;
}

TEST(Lock, ThatOfALostHostIsAwaitedForLongerThanThatOfAProcess) {
  const test::Scratch scratch;
  const int other = lock_as_other_host(scratch / "");
  auto taken = std::async(std::launch::async, [&] { return lock_folder(scratch / "", {}, {.to_die = 10ms}); });
  EXPECT_EQ(taken.wait_for(200ms), std::future_status::timeout);
  ::close(other);
  const auto lock = taken.get();
  EXPECT_TRUE(lock->is_held());
  EXPECT_TRUE(read_file(scratch / ".shoal-lock", 1024).starts_with(own_identity() + '\n'));
}

TEST(Lock, ThatOfALivingHostIsRefusedInTheEnd) {
  const test::Scratch scratch;
  const int other = lock_as_other_host(scratch / "");
  const auto start = std::chrono::steady_clock::now();
  EXPECT_TRUE(test::refuses([&] { lock_folder(scratch / "", {}, {.to_die = 10ms, .to_forget_host = 200ms}); },
                            CheckpointError::Kind::Unfit, "(process 7 on another-host)"));
  EXPECT_GE(std::chrono::steady_clock::now() - start, 200ms);
  EXPECT_EQ(read_file(scratch / ".shoal-lock", 1024), kOtherHost);
  ::close(other);
}

TEST(Lock, ALeaseIsTakenOnlyOnceItHasStoppedChanging) {
  const test::MemoryStore& store = test::MemoryStore::fresh();
  const std::string root = test::MemoryStore::url("run");
  {
    const auto living = lock_folder(root, {}, {.renewal = 10ms});
    EXPECT_TRUE(test::refuses([&] { lock_folder(root, {}); }, CheckpointError::Kind::Unfit, "another job"));
    EXPECT_TRUE(living->is_held());
  }
  write_file(root + "/.shoal-lock-0123456789abcdef", kOtherHost);
  const auto start = std::chrono::steady_clock::now();
  EXPECT_TRUE(lock_folder(root, {}, {.lease = 200ms})->is_held());
  EXPECT_GE(std::chrono::steady_clock::now() - start, 200ms);
  EXPECT_TRUE(store.objects.empty());
}

}  // namespace
}  // namespace shoal::checkpoint
