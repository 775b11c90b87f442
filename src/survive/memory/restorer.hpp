#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/recovery.hpp"
#include "shoal/comm/communicator.hpp"
#include "survive/memory/candidates.hpp"
#include "survive/memory/recorder.hpp"

namespace shoal::survival {

/// Loads a job from the records that its keepers hold, as from a checkpoint, so the job may have any layout. It changes
/// a record only by taking its updates back, so a fault in here loses nothing. All ranks make the same calls.
class Restorer {
 public:
  Restorer(const checkpoint::Ranks& ranks, comm::Communicator& group, Recorder& recorder,
           std::vector<std::string> hosts);

  /// Above that of every record.
  std::int64_t next_generation() const;
  /// Loads the newest whole step, unless that is before `earliest`, and returns its number.
  std::optional<std::int64_t> restore(std::int64_t earliest, const checkpoint::LoadSteps& steps);
  /// Why restore() found nothing, unless the job has never finished a step.
  std::string loss() const;
  /// The tensors that the restored records did not dare to leave in place.
  const std::set<std::string>& always_copied() const { return always_copied_; }

 private:
  bool load(const Candidate& candidate, const checkpoint::LoadSteps& steps);
  /// The index of each record that this rank is to read and finds intact, by the rank whose it is.
  std::map<int, std::string> read_indexes(const Candidate& candidate);
  /// Null unless the entry is in place.
  std::shared_ptr<std::byte> adopt(const Record& record, std::size_t entry) const;

  const checkpoint::Ranks& ranks_;
  comm::Communicator& group_;
  TensorFiles& tensor_files_;
  std::vector<std::string> hosts_;
  Files files_;
  std::map<std::uint64_t, Record> records_;
  std::vector<FoundRecord> found_;
  std::set<std::string> always_copied_;
  bool found_written_ = false;
};

}  // namespace shoal::survival
