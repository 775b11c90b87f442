#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/format/manifest.hpp"
#include "checkpoint/format/safetensors.hpp"

/// Which rank writes what, and where in its file. These are pure functions.
namespace shoal::checkpoint {

/// Elements of a tensor that a rank could write.
struct WriteItem {
  std::vector<std::string> names;
  TensorType type;
  Subset subset;
  /// A digest of the contents, if nothing keeps them equal on the ranks that hold them.
  std::optional<std::uint64_t> checksum;
  /// For a shard with a checksum: who else may hold it. Otherwise a checksum is of a whole tensor.
  Copies copies = Copies::None;
  /// Of a parameter's shard with copies in other meshes. They should be equal up to rounding, and those that plainly
  /// are not are refused.
  double norm = 0;
  /// If there are any, they are stored in the place of the elements.
  Digests digests;

  auto fields() { return std::tie(names, type, subset, checksum, copies, norm, digests); }
};

/// A rank's duties are one of these characters for each of its items.
inline constexpr char kSkip = '-';
inline constexpr char kWrite = 'w';
/// Write it under own_name(), because it differs from the lowest rank's.
inline constexpr char kWriteOwn = 'o';

/// The slots are those of the items that the rank writes.
FileLayout lay_out_file(int rank, const std::vector<WriteItem>& items, std::string_view duties);

struct SavePlan {
  /// For each rank.
  std::vector<std::string> duties;
  /// Complete but for its checksums.
  Manifest manifest;
};

/// Has each range written once, by the least burdened of the ranks that hold it, and all of them if their values
/// differ. Throws if the ranks' ranges do not make up whole tensors.
SavePlan plan_save(const std::vector<std::vector<WriteItem>>& items_by_rank);

}  // namespace shoal::checkpoint
