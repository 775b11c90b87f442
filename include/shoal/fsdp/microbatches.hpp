#pragma once

#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>

#include "shoal/fsdp/sharded_model.hpp"

namespace shoal {

namespace fsdp {
class Microbatches;
}

/// What microbatches() returns, for one range-for.
class MicrobatchRange {
 public:
  struct Iterator {
    MicrobatchRange* range;
    std::int64_t operator*() const { return range->index_.value(); }
    void operator++() const { range->advance(); }
    bool operator==(std::default_sentinel_t /*end*/) const { return !range->index_; }
  };

  MicrobatchRange(ShardedModel model, std::int64_t count, std::uint64_t seed);
  ~MicrobatchRange();
  MicrobatchRange(const MicrobatchRange&) = delete;
  MicrobatchRange& operator=(const MicrobatchRange&) = delete;

  Iterator begin();
  static std::default_sentinel_t end() { return {}; }

 private:
  void advance();

  ShardedModel model_;
  std::unique_ptr<fsdp::Microbatches> rounds_;
  std::int64_t buffer_versions_ = 0;
  std::optional<std::int64_t> index_;
};

/// Yields this rank's share of the indices below `count`. Make one forward and one backward for each. The gradients are
/// then the mean over all of them, with the same bits on any number of ranks. Inside the loop, the default generators
/// depend only on `seed` and the index. All ranks call it alike. See docs/same-bits.md.
inline MicrobatchRange microbatches(const ShardedModel& model, std::int64_t count, std::uint64_t seed) {
  return {model, count, seed};
}

}  // namespace shoal
