#include <gtest/gtest.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <torch/torch.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <random>

#include "survive/memory/backup.hpp"
#include "survive/memory/candidates.hpp"
#include "survive/memory/pages.hpp"
#include "survive/memory/update.hpp"

namespace shoal::survival {
namespace {

/// A record that holds the operands of its updates itself.
class UpdateOfRandomTensors {
 public:
  explicit UpdateOfRandomTensors(unsigned seed) : record_(Record::make(kCapacity)), chance_(seed) {
    constexpr std::size_t kTensors = 6;
    torch::manual_seed(seed);
    Record::Contents& contents = record_.contents();
    contents.chunk_bytes = std::int64_t{1024} << chance_() % 6;
    contents.undo = take(static_cast<std::int64_t>(kChangedOperands) * contents.chunk_bytes);
    contents.updates = take(kTensors * sizeof(Update));
    contents.regions = take(kTensors * kChangedOperands * sizeof(MemoryRegion));
    record_.header().update_count = kTensors;
    Update kind;
    for (Update& update : record_.updates()) {
      if (kind.is_first = actual_.empty() || chance_() % 2 == 0; kind.is_first) {
        kind.dtype = std::array{at::kFloat, at::kFloat, at::kBFloat16, at::kHalf, at::kDouble}.at(chance_() % 5);
        kind.settings = {0.1,
                         chance_() % 5 == 0 ? 0 : 0.9,
                         0.99,
                         0.01,
                         1e-8,
                         chance_() % 2 == 0,
                         static_cast<std::int64_t>(1 + chance_() % 9)};
      }
      add(update = kind);
    }
  }

  const Record& record() const { return record_; }
  bool is_stepped() const { return std::ranges::equal(actual_, stepped_, has_same_bits); }
  bool is_as_before() const { return std::ranges::equal(actual_, before_, has_same_bits); }

 private:
  static constexpr std::int64_t kCapacity = 64 << 20;

  static bool has_same_bits(const at::Tensor& a, const at::Tensor& b) {
    return torch::equal(a.view(at::kByte), b.view(at::kByte));
  }

  /// Some are zero, denormal, infinite or no number.
  at::Tensor draw(std::int64_t count, at::ScalarType dtype) {
    const at::Tensor values = torch::randn({count}) * torch::randn({count}).mul(3).exp();
    for (const double odd : {0.0, 1e-42, double{INFINITY}, double{NAN}})
      values[static_cast<std::int64_t>(chance_() % count)] = odd;
    return values.to(dtype);
  }

  void add(Update& update) {
    const auto count = static_cast<std::int64_t>(1 + chance_() % (chance_() % 2 == 0 ? 40 : 90'000));
    const auto place = [&](const at::Tensor& values) {
      const auto [offset, bytes] = take(static_cast<std::int64_t>(values.nbytes()));
      torch::from_blob(record_.at(offset), {count}, update.dtype).copy_(values);
      return MemoryRegion{.live = {0, offset, bytes}, .digest = digest_of({record_.at(offset), values.nbytes()})};
    };
    const std::array changed{draw(count, update.dtype), draw(count, update.dtype), draw(count, update.dtype).abs()};
    for (std::size_t operand = 0; operand < kChangedOperands; ++operand) {
      update.regions.at(operand) = static_cast<int>(actual_.size());
      const MemoryRegion region = record_.regions()[actual_.size()] = place(changed.at(operand));
      actual_.push_back(torch::from_blob(record_.at(region.live.offset), {count}, update.dtype));
      before_.push_back(changed.at(operand).clone());
      stepped_.push_back(changed.at(operand));
    }
    const at::Tensor gradient = draw(count, update.dtype);
    update.gradient = place(gradient);
    const auto [offset, bytes] = take(room_for_codes(update.gradient.live.bytes, update.dtype));
    update.codes = {0, offset, bytes};
    fsdp::step_batch({update.settings, {changed[0]}, {gradient}, {changed[1]}, {changed[2]}});
  }

  Record::Section take(std::int64_t bytes) {
    return {std::exchange(end_, end_ + static_cast<std::int64_t>(comm::round_up(bytes, 64))), bytes};
  }

  Record record_;
  std::mt19937 chance_;
  std::int64_t end_ = Record::kHeaderBytes;
  std::vector<at::Tensor> actual_, before_, stepped_;
};

/// Kills the process at any instruction. A timer interrupts it on a busy machine too, where a thread might not run.
void die_soon(const Record::Header& header) {
  static const Record::Header* const watched = &header;
  static const std::int64_t start = header.progress;
  const auto look = [](int) {
    if (std::abs(watched->progress - start) >= 3) raise(SIGKILL);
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

TEST(Update, GivesTheBitsOfWholeTensorsAndTakesThemBack) {
  for (unsigned seed = 0; seed < 30; ++seed) {
    const UpdateOfRandomTensors update(seed);
    make_updates(update.record(), {}, 0);
    EXPECT_TRUE(update.is_stepped()) << "with the seed " << seed;
    EXPECT_TRUE(rewind(update.record(), {}) && update.is_as_before()) << "with the seed " << seed;
  }
}

TEST(Update, IsTakenBackHoweverOftenItIsKilled) {
  constexpr unsigned kSeeds = 12;
  constexpr int kKills = 4;
  at::set_num_threads(1);
  int torn = 0;
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    const UpdateOfRandomTensors update(seed);
    const Record& record = update.record();
    if (seed % 2 == 0) make_updates(record, {}, 0);
    for (int kills = 0; kills < kKills; ++kills) {
      const pid_t child = fork();
      ASSERT_GE(child, 0);
      if (child == 0) {
        die_soon(record.header());
        seed % 2 == 1 && kills == 0 ? void(make_updates(record, {}, 0)) : void(rewind(record, {}));
        _exit(0);
      }
      waitpid(child, nullptr, 0);
      torn += static_cast<int>(record.header().progress % 2);
    }
    EXPECT_TRUE(rewind(record, {}) && update.is_as_before()) << "with the seed " << seed;
  }
  EXPECT_GT(torn, 0);
}

TEST(Update, OfATrainingNeedsAboutAByteForEachElement) {
  constexpr std::int64_t kCount = kTileBytes / sizeof(float);
  torch::manual_seed(0);
  const std::array now{torch::randn({kCount}).mul(0.02), torch::zeros({kCount}), torch::zeros({kCount})};
  std::vector<std::uint8_t> codes(kCount);
  std::vector<std::byte> escapes(kChangedOperands * kTileBytes);
  for (std::int64_t step = 1; step <= 50; ++step) {
    const std::array before{now[0].clone(), now[1].clone(), now[2].clone()};
    const at::Tensor gradient = torch::randn({kCount}).mul(1e-3);
    const fsdp::AdamSettings settings{1e-3, 0.9, 0.999, 0.1, 1e-8, false, step};
    fsdp::step_batch({settings, {now[0]}, {gradient}, {now[1]}, {now[2]}});
    const auto at = [](const at::Tensor& tensor) { return static_cast<std::byte*>(tensor.data_ptr()); };
    const Tile tile{at::kFloat,
                    settings,
                    kCount,
                    {at(before[0]), at(before[1]), at(before[2])},
                    {at(now[0]), at(now[1]), at(now[2])},
                    at(gradient),
                    codes.data()};
    EXPECT_LT(encode_step(tile, escapes.data()), step < 10 ? 12 * kCount : kCount / 4) << "at step " << step;
  }
}

constexpr int kUnfinished = 5;

FoundRecord seen(std::int64_t generation, std::int64_t step, int rank, int by = 0) {
  return {.generation = generation,
          .serial = step,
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
