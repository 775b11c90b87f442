#pragma once

#include <set>
#include <string>
#include <vector>

#include "checkpoint/contents.hpp"
#include "checkpoint/save.hpp"
#include "checkpoint/state.hpp"

/// A checkpoint may leave frozen parameters out. It keeps digests of each, so that a load can tell whether the model
/// has the weights that the trained ones belong to. Formats 1 and 2 kept only a *sample*, the first few elements.
namespace shoal::checkpoint {

/// The stored tensor that stands for the slice, if it was left out, or null.
const StoredTensor* find_frozen(const Incoming& incoming, const LocalTensor& local, const ShardSlice& slice);

/// Compares the model with what a checkpoint knows of its frozen parameters. No rank need hold a whole one.
class FrozenCheck {
 public:
  /// Returns why the slice cannot be the one that was left out, if this rank can tell alone, or else an empty string.
  std::string add(const Incoming& incoming, const StoredTensor& frozen, const LocalTensor& local,
                  const ShardSlice& slice);
  /// The digests of this rank's slices.
  const std::vector<WriteItem>& report() const { return slices_; }
  /// The problems that all ranks' reports show.
  static std::vector<std::string> judge(const Incoming& incoming, const std::vector<std::vector<WriteItem>>& reports);

 private:
  std::vector<WriteItem> slices_;
};

}  // namespace shoal::checkpoint
