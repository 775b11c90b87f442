#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <vector>

/// Which records a job restores from, and which rank reads each. These are pure functions.
namespace shoal::survival {

/// In place of the rank of a record that cannot be used.
inline constexpr int kInvalidRank = -1;

/// A record that a host's keeper holds, and that is not empty.
struct FoundRecord {
  std::uint64_t inode = 0;
  std::int64_t generation = 0;
  std::int64_t serial = 0;
  std::int64_t step = 0;
  int rank = 0;
  int ranks = 0;
  bool is_committed = false;
  /// A rank of the present job on that host.
  int seen_by = 0;
  auto fields() { return std::tie(inode, generation, serial, step, rank, ranks, is_committed, seen_by); }
};

/// The records of one moment.
struct Candidate {
  std::int64_t step = 0;
  int ranks = 0;
  bool is_committed = false;
  /// By the rank whose it is. `seen_by` is the rank that is to read it.
  std::map<int, FoundRecord> records;

  bool is_complete() const { return std::ssize(records) == ranks; }
};

/// In the order in which to try them. One that lacks ranks may still serve, if others held replicas. `hosts` names the
/// host of each present rank.
std::vector<Candidate> find_candidates(const std::vector<FoundRecord>& found, const std::vector<std::string>& hosts);

/// Such as "the state of rank 2 and rank 3 after step 40 is gone". Empty if no step was ever committed.
std::string describe_loss(const std::vector<FoundRecord>& found);

}  // namespace shoal::survival
