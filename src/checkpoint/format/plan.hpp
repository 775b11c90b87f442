#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/format/manifest.hpp"
#include "checkpoint/format/tensor.hpp"

/// Which rank writes what, and where in its file. These are pure functions.
namespace shoal::checkpoint {

/// Elements of a tensor that a rank could write. See Holding.
struct Offer {
  std::vector<std::string> names;
  TensorType type;
  Range range;
  /// Of the contents, for a whole tensor that nothing keeps equal on all ranks.
  std::optional<std::uint64_t> checksum;
  Grid grid;
  /// A few values of a shard that ranks outside its mesh may hold too. They should be replicas, up to rounding.
  std::vector<double> sample;
};

std::string print_offers(const std::vector<Offer>& offers);
std::vector<Offer> parse_offers(std::string_view text);

/// A rank's duties are one of these characters for each of its offers.
inline constexpr char kSkip = '-';
inline constexpr char kWrite = 'w';
/// Write it under own_name(), because it differs from the lowest rank's.
inline constexpr char kWriteOwn = 'o';

struct FileLayout {
  struct Slot {
    std::size_t offer = 0;
    std::int64_t offset = 0;
  };

  std::string header;
  /// In the order of the file.
  std::vector<Slot> slots;
  std::int64_t bytes = 0;
};

FileLayout lay_out_file(int rank, const std::vector<Offer>& offers, std::string_view duties);

struct SavePlan {
  /// For each rank.
  std::vector<std::string> duties;
  /// Complete but for its checksums.
  Manifest manifest;
};

/// Has each range written once, by the least burdened of the ranks that offer it. Throws if the ranks' ranges do not
/// make up whole tensors.
SavePlan plan_save(const std::vector<std::vector<Offer>>& offers_by_rank);

}  // namespace shoal::checkpoint
