#pragma once

#include <map>
#include <set>
#include <string>

#include "survive/keeper/protocol.hpp"

namespace shoal::survival {

/// Tells a restart of a job from the next job, under a launcher whose keeper outlasts both. A process is compared with
/// the last one that had its local rank.
class Ownership {
 public:
  enum class Verdict : std::uint8_t { First, Restart, OtherJob };

  Verdict admit(const Origin& origin);
  /// A process of the current job has ended before its work did.
  void note_interruption();

 private:
  struct Last {
    Origin origin;
    /// All that its wrapper has run.
    std::set<std::string> jobs;
    /// Its wrapper had run that job before, so a restart would begin with another.
    bool is_repeat = false;
    bool was_interrupted = false;
  };

  std::map<int, Last> by_local_rank_;
};

}  // namespace shoal::survival
