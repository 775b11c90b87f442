#pragma once

#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "shoal/comm/communicator.hpp"

namespace shoal::cli {

struct RankFacts {
  comm::Description::Member member;
  std::string kernel;  ///< The same for all ranks that one running kernel serves, in whatever container.
  std::string instruction_set;
  std::string torch_version;
  std::string links;
  std::set<int> cpus;
  int threads = 0;          ///< OMP_NUM_THREADS, or 0 if it is not set.
  std::string transport;    ///< SHOAL_TRANSPORT.
  bool named_host = false;  ///< SHOAL_HOST is set.
  bool huge_pages = true;
  /// All ranks know the member already.
  auto fields() {
    return std::tie(kernel, instruction_set, torch_version, links, cpus, threads, transport, named_host, huge_pages);
  }
};

/// All-reduce inside one host, or between the first ranks of two.
struct LinkFacts {
  int from_host = 0;
  int to_host = 0;
  double microseconds = 0;
  double gigabytes_per_second = 0;
  auto fields() { return std::tie(from_host, to_host, microseconds, gigabytes_per_second); }
};

struct JobFacts {
  std::vector<RankFacts> ranks;
  std::vector<LinkFacts> links;
};

/// "inside host 0", or "from host 0 to host 1".
std::string name_of(const LinkFacts& link);

/// What is wrong or slow, each with its remedy.
std::vector<std::string> diagnose(const JobFacts& job);

}  // namespace shoal::cli
