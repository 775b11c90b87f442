#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/format/plan.hpp"
#include "checkpoint/load.hpp"
#include "checkpoint/ranks.hpp"
#include "shoal/comm/communicator.hpp"
#include "survive/job/keeper_link.hpp"
#include "survive/memory/candidates.hpp"
#include "survive/memory/record.hpp"

namespace shoal::survival {

/// Loads a job from the records that its keepers hold, as from a checkpoint, so the job may have any layout. It changes
/// a record only by finishing its update, so a fault in here loses nothing. All ranks make the same calls.
class Restorer {
 public:
  Restorer(const checkpoint::Ranks& ranks, comm::Communicator& group, const ShelfLink& shelf,
           std::vector<std::string> hosts);

  /// Above that of every record.
  std::int64_t next_generation() const;
  /// Loads the newest whole step, unless that is before `earliest`, and returns its number.
  std::optional<std::int64_t> restore(std::int64_t earliest, const checkpoint::LoadSteps& steps);
  /// Why restore() found nothing, unless the job has never finished a step.
  std::string loss() const;
  /// The tensors that the restored records did not dare to leave in place.
  const std::set<std::string>& restless() const { return restless_; }

 private:
  bool load(const Candidate& candidate, const checkpoint::LoadSteps& steps);
  /// Lets a rank take over the tensors that its own record has in place, instead of copying them.
  checkpoint::LoadSteps inheriting(checkpoint::LoadSteps steps, const Record& record,
                                   const std::vector<checkpoint::Offer>& offers) const;
  /// A line for each record that this rank is to read and finds intact: its rank, and its offers.
  std::string read_offers(const Candidate& candidate);

  const checkpoint::Ranks& ranks_;
  comm::Communicator& group_;
  std::vector<std::string> hosts_;
  Files files_;
  std::map<std::uint64_t, Record> records_;
  std::vector<Sighting> sightings_;
  std::set<std::string> restless_;
  bool found_written_ = false;
};

}  // namespace shoal::survival
