#pragma once

#include <array>
#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shoal/comm/communicator.hpp"
#include "survive/memory/recorder.hpp"

namespace shoal::survival {

/// For each rank its *buddy*, the one on the next host that keeps a copy of its state. Empty if there is one host.
std::vector<int> choose_buddies(const std::vector<std::string>& hosts);

/// For each rank that is `leaving` a buddy on a host that stays, and -1 for the others. Empty if no host does.
std::vector<int> choose_staying_buddies(const std::vector<std::string>& hosts, const std::vector<bool>& leaving);

/// Sends whole records to another host, behind the next steps. A rank keeps its own copy too, since all must go back to
/// one step. Copies take turns, so that the last set stays whole until the next one is.
class Backup {
 public:
  /// A rank whose buddy is -1 only receives.
  Backup(Recorder& recorder, const std::vector<int>& buddies, int rank);

  bool has_buddy() const { return buddy_ >= 0; }
  /// All ranks must have returned from finish() since the last one.
  void start(comm::Communicator& group);
  void finish();

 private:
  using Turns = std::array<std::optional<Record>, 2>;

  Recorder& recorder_;
  int buddy_ = -1;
  Turns own_;
  /// By the rank whose they are.
  std::map<int, Turns> copies_;
  std::size_t turn_ = 0;
  std::vector<comm::Request> transfers_;
};

}  // namespace shoal::survival
