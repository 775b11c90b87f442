#include <gtest/gtest.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <torch/torch.h>

#include <algorithm>
#include <csignal>
#include <random>

#include "survive/memory/backup.hpp"
#include "survive/memory/candidates.hpp"
#include "survive/memory/pages.hpp"
#include "survive/memory/update.hpp"

namespace shoal::survival {
namespace {

/// A record that holds the operands of its update itself.
class UpdateOfRandomTensors {
 public:
  explicit UpdateOfRandomTensors(unsigned seed) : record_(Record::make(kCapacity)) {
    constexpr std::size_t kTensors = 6;
    std::mt19937 chance(seed);
    torch::manual_seed(seed);
    Record::Contents& contents = record_.contents();
    contents.chunk_bytes = std::int64_t{1024} << chance() % 6;
    contents.undo = take(kChangedOperands * contents.chunk_bytes);
    contents.updates = take(kTensors * sizeof(Update));
    for (Update& update : record_.updates()) {
      update = {.dtype = std::array{at::kFloat, at::kFloat, at::kBFloat16, at::kDouble}.at(chance() % 4),
                .settings = {0.1, 0.9, 0.99, 0.01, 1e-8, false, static_cast<std::int64_t>(1 + chance() % 2)}};
      const auto count = static_cast<std::int64_t>(1 + chance() % (chance() % 2 == 0 ? 40 : 90'000));
      const bool has_maximum = chance() % 2 == 0;
      fsdp::FusedBatch whole{update.settings};
      const std::array lists{&whole.parameters, &whole.averages, &whole.squares, &whole.maxima, &whole.gradients};
      for (std::size_t operand = 0; operand < lists.size(); ++operand) {
        if (operand == Update::Maximum && !has_maximum) continue;
        const at::Tensor values = torch::rand({count}).to(update.dtype);
        const auto [offset, bytes] = take(static_cast<std::int64_t>(values.nbytes()));
        update.operands.at(operand) = {0, offset, bytes};
        actual_.push_back(torch::from_blob(record_.at(offset), {count}, update.dtype).copy_(values));
        expected_.push_back(lists.at(operand)->emplace_back(values));
      }
      fsdp::step_batch(whole);
    }
  }

  const Record& record() const { return record_; }
  bool is_right() const { return std::ranges::equal(actual_, expected_, torch::equal); }

 private:
  static constexpr std::int64_t kCapacity = 32 << 20;

  Record::Section take(std::int64_t bytes) {
    return {std::exchange(end_, end_ + static_cast<std::int64_t>(comm::round_up(bytes, 64))), bytes};
  }

  Record record_;
  std::int64_t end_ = Record::kHeaderBytes;
  std::vector<at::Tensor> actual_;
  std::vector<at::Tensor> expected_;
};

/// Kills the process at any instruction. A timer interrupts it on a busy machine too, where a thread might not run.
void die_soon_after(const Record::Header& header, std::int64_t progress) {
  static const Record::Header* const watched = &header;
  static const std::int64_t least = progress;
  const auto look = [](int) {
    if (watched->progress >= least) raise(SIGKILL);
  };
  const itimerval often{.it_interval = {0, 100}, .it_value = {0, 100}};
  if (signal(SIGALRM, look) == SIG_ERR || setitimer(ITIMER_REAL, &often, nullptr) != 0) _exit(1);
}

TEST(Record, DigestShowsAWriteToAnyOneByte) {
  std::vector<std::byte> bytes((std::size_t{3} << 20) + 5);
  std::mt19937 chance(0);
  for (int write = 0; write < 100; ++write) {
    const std::uint64_t before = digest_of(bytes);
    bytes[write == 0 ? bytes.size() - 1 : chance() % bytes.size()] ^= std::byte{1};
    EXPECT_NE(digest_of(bytes), before);
  }
}

TEST(Update, GivesTheBitsOfWholeTensorsHoweverOftenItIsKilled) {
  constexpr unsigned kSeeds = 12;
  constexpr int kKills = 3;
  at::set_num_threads(1);
  int torn = 0;
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    const UpdateOfRandomTensors update(seed);
    const Record::Header& header = update.record().header();
    for (int kills = 0; kills < kKills && !header.settled; ++kills) {
      const std::int64_t before = header.progress;
      const pid_t child = fork();
      ASSERT_GE(child, 0);
      if (child == 0) {
        die_soon_after(header, before + 3);
        finish_update(update.record(), {});
        _exit(0);
      }
      waitpid(child, nullptr, 0);
      torn += static_cast<int>(header.progress % 2);
    }
    finish_update(update.record(), {});
    EXPECT_TRUE(update.is_right()) << "with the seed " << seed;
  }
  EXPECT_GT(torn, 0);
}

constexpr int kUnfinished = 5;

FoundRecord seen(std::int64_t generation, std::int64_t step, int rank, int by = 0) {
  return {.generation = generation,
          .step = step,
          .rank = rank,
          .ranks = 3,
          .is_committed = step != kUnfinished,
          .seen_by = by};
}

std::vector<std::int64_t> steps_to_try(const std::vector<FoundRecord>& found) {
  std::vector<std::int64_t> steps;
  for (const Candidate& each : find_candidates(found, {"a", "a", "b"})) steps.push_back(each.step);
  return steps;
}

TEST(Candidates, AStepThatSomeRanksHadNotWrittenIsPassedOver) {
  using Steps = std::vector<std::int64_t>;
  EXPECT_EQ(steps_to_try({seen(0, 4, 0), seen(0, 4, 1), seen(0, 4, 2), seen(0, 5, 0), seen(0, 5, 1)}), Steps{4});
  EXPECT_EQ(steps_to_try({seen(0, 4, 0), seen(0, 4, 1), seen(0, 5, 0)}), Steps{4});
  EXPECT_EQ(steps_to_try({seen(0, 2, 0), seen(0, 2, 1), seen(0, 2, 2), seen(0, 3, 0), seen(0, 3, 1)}), (Steps{3, 2}));
  EXPECT_EQ(steps_to_try({seen(0, 5, 0), seen(0, 5, 1)}), Steps{});
  // A host has come back with the records of a past that the job has left.
  EXPECT_EQ(steps_to_try({seen(0, 9, 2), seen(1, 6, 0), seen(1, 6, 1), seen(1, 6, 2)}), (Steps{6, 9}));
}

TEST(Candidates, ARankReadsItsOwnRecordIfThatIsOnItsHost) {
  const auto records =
      find_candidates({seen(0, 1, 0, 2), seen(0, 1, 1, 2), seen(0, 1, 1), seen(0, 1, 2)}, {"a", "a", "b"})[0].records;
  EXPECT_EQ((std::array{records.at(0).seen_by, records.at(1).seen_by, records.at(2).seen_by}), (std::array{2, 1, 0}));
}

TEST(Pages, ADroppedBlockServesTheNextOfItsSizeAsZeros) {
  constexpr std::size_t kBytes = 20'000;
  Pages pages;
  auto block = pages.allocate(kBytes);
  const auto neighbour = pages.allocate(kBytes);
  std::byte* const address = block.get();
  for (std::byte* data : {address, neighbour.get()}) std::fill_n(data, kBytes, std::byte{7});
  block = nullptr;
  EXPECT_NE(pages.allocate(3 * kBytes).get(), address);
  block = pages.allocate(kBytes);
  ASSERT_EQ(block.get(), address);
  EXPECT_EQ(std::count(address, address + kBytes, std::byte{0}), kBytes);
  EXPECT_EQ(std::count(neighbour.get(), neighbour.get() + kBytes, std::byte{7}), kBytes);
}

TEST(Buddies, AreOnAnotherHost) {
  std::mt19937 chance(0);
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<std::string> hosts(1 + chance() % 9);
    for (std::string& host : hosts) host = std::to_string(chance() % 4);
    const std::vector<int> buddies = choose_buddies(hosts);
    ASSERT_EQ(buddies.empty(), std::ranges::count(hosts, hosts[0]) == std::ssize(hosts));
    for (std::size_t rank = 0; rank < buddies.size(); ++rank) EXPECT_NE(hosts[buddies[rank]], hosts[rank]);
  }
}

}  // namespace
}  // namespace shoal::survival
