#pragma once

#include <poll.h>

#include <cstdint>
#include <string>
#include <vector>

#include "comm/os/process.hpp"
#include "comm/settings.hpp"

namespace shoal::comm {

/// Finds out which ranks share a host by trying it. The first rank to bind a local socket named after the job is the
/// host's leader, and hands a memory file to each rank that calls. A rank is on that host if it can map the file.
class HostLeaderSearch {
 public:
  HostLeaderSearch(const Settings& settings, std::uint64_t job);

  /// Makes progress without blocking. A leader must keep calling until every rank has joined.
  void advance();
  void append_to(std::vector<pollfd>& descriptors) const;

  bool done() const { return leader_ >= 0; }
  int leader() const { return leader_; }
  /// Why this rank cannot share memory although it was meant to. Empty otherwise.
  const std::string& obstacle() const { return obstacle_; }

 private:
  void become_leader_or_call();
  void read_reply();

  const Settings& settings_;
  std::string name_;
  int leader_ = -1;
  std::string obstacle_;
  Descriptor file_;
  Descriptor listener_;
  Descriptor call_;
  int refusals_ = 0;
};

}  // namespace shoal::comm
