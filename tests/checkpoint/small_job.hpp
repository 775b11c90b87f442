#pragma once

#include <gtest/gtest.h>
#include <torch/torch.h>

#include <string>

#include "checkpoint/load.hpp"
#include "checkpoint/save.hpp"

/// A job without an engine, for the tests of files.
namespace shoal::checkpoint {

inline const Ranks alone(nullptr, at::kCPU);

/// Every element and the document tell the version, so that no mixture can pass for either.
inline JobState versioned_state(const Ranks& ranks, int version, std::int64_t elements = 6) {
  const std::int64_t count = elements / ranks.size();
  JobState state{.documents = {{"extra", {std::to_string(version)}}}};
  for (const char* name : {"a", "b"}) {
    const ShardSlice slice{{name}, {elements}, ranks.rank() * count, count};
    state.model.push_back({torch::full({count}, version, torch::kFloat), {slice}, true, true});
  }
  return state;
}

inline void save_version(const Ranks& ranks, const std::filesystem::path& root, int version, bool async = false) {
  const Describe describe = [&] { return versioned_state(ranks, version); };
  async ? start_saving_state(ranks, root, describe, 1)() : save_state(ranks, root, describe, 1);
}

inline int load_version(const std::filesystem::path& root, const Ranks& ranks = alone) {
  const JobState state = versioned_state(ranks, 0);
  int version = 0;
  load_state(ranks, root,
             {.describe = [&] { return state; },
              .accept = [&](const Loaded& loaded) { version = std::stoi(loaded.documents.at("extra").text); },
              .install = [] {}});
  for (const LocalTensor& local : state.model) EXPECT_TRUE(local.tensor.eq(version).all().item<bool>());
  return version;
}

}  // namespace shoal::checkpoint
