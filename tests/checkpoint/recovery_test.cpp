#include "checkpoint/recovery.hpp"

#include <gtest/gtest.h>

#include <array>
#include <string>
#include <vector>

#include "checkpoint/scratch.hpp"
#include "checkpoint/small_job.hpp"
#include "checkpoint/tensors.hpp"

namespace shoal::checkpoint {
namespace {

TEST(MemoryCheckpoint, ReplicasMakeUpForALostRankButNotForItsShareOfAnOptimizer) {
  JobState state = versioned_state(alone, 1);
  state.optimizers.push_back({.kind = "SGD", .groups = {{{0, 1}}}, .states = {{0, {{{"momentum", torch::ones(6)}}}}}});
  const auto load_without_rank_one = [&] {
    const Listing listing = list_tensors(state);
    const auto bytes = [&](std::size_t entry, const std::string& /*name*/) {
      return bytes_of(listing.entries[entry].tensor);
    };
    const auto read = [&](const EntryRange& range, const Sink& sink) {
      sink(0, std::string(bytes(range.entry, "").substr(range.bytes.first, range.bytes.count)));
    };
    load_from_memory(alone, {{complete_index(std::array<std::string_view, 1>{listing.index}, bytes), ""}, read},
                     {.describe = [&] { return state; }, .accept = [](const Loaded&) {}, .install = [] {}});
  };
  EXPECT_NO_THROW(load_without_rank_one());
  state.optimizers[0].share = {0};
  EXPECT_TRUE(test::refuses(load_without_rank_one, CheckpointError::Kind::Unfit, "the share of one is lost"));
}

}  // namespace
}  // namespace shoal::checkpoint
