#include "cli/diagnosis.hpp"

#include <algorithm>
#include <cstddef>
#include <map>

#include "cli/text.hpp"

namespace shoal::cli {
namespace {

using Findings = std::vector<std::string>;

// A link stands out when it is this many times worse than the median of its kind.
constexpr double kOutlierFactor = 3;
// Beyond these a link is slow on any recent hardware: 10 Gb/s Ethernet carries 1.1 GB/s.
constexpr double kSlowGigabytesPerSecond = 0.5;
constexpr double kSlowNetworkMicroseconds = 1000;
constexpr double kSlowMemoryMicroseconds = 50;

std::string ranks_text(const std::set<int>& ranks) { return (ranks.size() == 1 ? "rank " : "ranks ") + ranges(ranks); }

std::map<std::string, std::set<int>> ranks_by(const JobFacts& job, std::string RankFacts::*key) {
  std::map<std::string, std::set<int>> groups;
  for (const RankFacts& rank : job.ranks) groups[rank.*key].insert(rank.member.name);
  return groups;
}

void check_machine(const JobFacts& job, const std::set<int>& ranks, Findings& findings) {
  std::set<int> hosts;
  std::set<int> cpus;
  std::size_t threads = 0;
  for (const int number : ranks) {
    const RankFacts& rank = job.ranks[static_cast<std::size_t>(number)];
    hosts.insert(rank.member.host);
    cpus.insert(rank.cpus.begin(), rank.cpus.end());
    threads += rank.threads > 0 ? static_cast<std::size_t>(rank.threads) : rank.cpus.size();
  }
  const RankFacts& first = job.ranks[static_cast<std::size_t>(*ranks.begin())];
  const std::string who = first.member.machine + " (" + ranks_text(ranks) + ")";
  const bool forced = first.transport == "tcp";
  if (ranks.size() > 1 && (hosts.size() > 1 || forced)) {
    findings.push_back("On " + who + ", ranks use the network where shared memory would be several times faster. " +
                       (forced             ? "Unset SHOAL_TRANSPORT."
                        : first.named_host ? "Unset SHOAL_HOST."
                                           : "Run them as one user in one container."));
  }
  if (ranks.size() > cpus.size()) {
    findings.push_back("On " + who + ", " + counted(ranks.size(), "rank") + " share " + counted(cpus.size(), "core") +
                       ", so they wait for each other's turn. Start fewer, or give the job more cores.");
  } else if (threads > cpus.size()) {
    findings.push_back("On " + who + ", " + counted(threads, "compute thread") + " share " +
                       counted(cpus.size(), "core") +
                       ". Set OMP_NUM_THREADS=" + std::to_string(cpus.size() / ranks.size()) + ".");
  }
  if (!first.huge_pages) {
    findings.push_back("On " + who + ", transparent huge pages are off, which makes large tensors slow to allocate. " +
                       "Write madvise to /sys/kernel/mm/transparent_hugepage/enabled.");
  }
}

void check_alike(const JobFacts& job, std::string RankFacts::*key, const std::string& what, const std::string& remedy,
                 Findings& findings) {
  std::vector<std::string> sides;
  for (const auto& [value, ranks] : ranks_by(job, key)) sides.push_back(value + " on " + ranks_text(ranks));
  if (sides.size() > 1) findings.push_back(what + " differ: " + join(sides, "; ") + ". " + remedy);
}

double median_of(const std::vector<LinkFacts>& links, double LinkFacts::*figure) {
  std::vector<double> figures(links.size());
  std::ranges::transform(links, figures.begin(), figure);
  std::ranges::sort(figures);
  return (figures[figures.size() / 2] + figures[(figures.size() - 1) / 2]) / 2;
}

void check_links(std::vector<LinkFacts> links, bool network, Findings& findings) {
  std::erase_if(links, [&](const LinkFacts& link) { return (link.from_host != link.to_host) != network; });
  if (links.empty()) return;
  const double slow_time = std::min(network ? kSlowNetworkMicroseconds : kSlowMemoryMicroseconds,
                                    kOutlierFactor * median_of(links, &LinkFacts::microseconds));
  const double slow_rate =
      std::max(kSlowGigabytesPerSecond, median_of(links, &LinkFacts::gigabytes_per_second) / kOutlierFactor);
  std::map<std::string, std::vector<std::string>> by_fault;
  for (const LinkFacts& link : links) {
    if (link.microseconds > slow_time) by_fault["Latency is high "].push_back(name_of(link));
    if (link.gigabytes_per_second < slow_rate) by_fault["Bandwidth is low "].push_back(name_of(link));
  }
  for (const auto& [fault, names] : by_fault) {
    const bool everywhere = names.size() > 1 && names.size() == links.size();
    findings.push_back(fault +
                       (everywhere ? (network ? "between all hosts" : "inside every host") : join(names, ", ")) +
                       (network ? ". If the hosts have a faster network, name its interface in SHOAL_SOCKET_IFNAME."
                                : ". Look for other work on those cores."));
  }
}

}  // namespace

std::string name_of(const LinkFacts& link) {
  const std::string from = "host " + std::to_string(link.from_host);
  return link.from_host == link.to_host ? "inside " + from
                                        : "from " + from + " to host " + std::to_string(link.to_host);
}

std::vector<std::string> diagnose(const JobFacts& job) {
  Findings findings;
  if (job.ranks.size() == 1) {
    findings.emplace_back("This job has one rank. Start it as you start training: shoal run -n 2 shoal doctor");
  }
  for (const auto& [kernel, ranks] : ranks_by(job, &RankFacts::kernel)) check_machine(job, ranks, findings);
  check_alike(job, &RankFacts::torch_version, "Versions of torch", "Install the same one everywhere.", findings);
  check_alike(job, &RankFacts::instruction_set, "Instruction sets",
              "Results agree, but the slowest sets the pace; check SHOAL_ISA.", findings);
  check_links(job.links, /*network=*/false, findings);
  check_links(job.links, /*network=*/true, findings);
  return findings;
}

}  // namespace shoal::cli
