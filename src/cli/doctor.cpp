#include "cli/doctor.hpp"

#include <torch/headeronly/version.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>

#include "cli/cores.hpp"
#include "cli/diagnosis.hpp"
#include "cli/text.hpp"
#include "cli/timing.hpp"
#include "comm/codec.hpp"
#include "comm/os/process.hpp"
#include "comm/os/procfs.hpp"
#include "shoal/backend/launch.hpp"

namespace shoal::cli {
namespace {

std::string first_line(const char* path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

/// Gives every rank's value to all.
template <typename Value>
std::vector<Value> gather_values(comm::Communicator& world, const Value& value) {
  std::vector<std::vector<std::byte>> blocks(world.size());
  for (const char byte : comm::codec::encode(value)) blocks[world.rank()].push_back(static_cast<std::byte>(byte));
  world.run(comm::AllGatherAnySize{&blocks});
  std::vector<Value> values;
  values.reserve(blocks.size());
  for (const auto& block : blocks) {
    values.push_back(comm::codec::decode<Value>({reinterpret_cast<const char*>(block.data()), block.size()}).value());
  }
  return values;
}

std::vector<RankFacts> examine_ranks(comm::Communicator& world) {
  const comm::Description description = world.describe();
  const std::string boot = comm::boot_id();
  RankFacts self{
      .kernel = boot.empty() ? description.members[world.rank()].machine : boot,
      .instruction_set = description.instruction_set,
      .torch_version = TORCH_VERSION,
      .links = join(description.links, ","),
      .threads = static_cast<int>(std::strtol(comm::environment_value("OMP_NUM_THREADS").c_str(), nullptr, 10)),
      .transport = comm::environment_value("SHOAL_TRANSPORT"),
      .named_host = !comm::environment_value("SHOAL_HOST").empty(),
      .huge_pages = first_line("/sys/kernel/mm/transparent_hugepage/enabled").find("[never]") == std::string::npos};
  for (const Core& core : usable_cores()) self.cpus.insert(core.begin(), core.end());
  std::vector<RankFacts> ranks = gather_values(world, self);
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) ranks[rank].member = description.members[rank];
  return ranks;
}

LinkFacts measure_link(comm::Communicator& group, int from_host, int to_host) {
  return {from_host, to_host, time_cell(group, {.bytes = 8}, 5, 40).microseconds,
          time_cell(group, {.bytes = std::size_t{8} << 20}, 3, 1).bus_bandwidth};
}

/// Measures every host, then a ring through all hosts, in at most four rounds however many there are.
std::vector<LinkFacts> examine_links(comm::Communicator& world, const std::vector<RankFacts>& ranks) {
  std::vector<std::vector<int>> hosts;
  for (const RankFacts& rank : ranks) {
    const auto host = static_cast<std::size_t>(rank.member.host);
    hosts.resize(std::max(hosts.size(), host + 1));
    hosts[host].push_back(rank.member.name);
  }
  const int count = static_cast<int>(hosts.size());
  const auto ranks_of = [&](int host) -> const std::vector<int>& { return hosts[static_cast<std::size_t>(host)]; };

  std::vector<LinkFacts> links;
  for (int round = 0; round < 4; ++round) {
    LinkFacts measured;
    for (int from = 0; from < count; ++from) {
      const int to = round == 0 ? from : (from + 1) % count;
      // No host is in two links of one round. The link that closes the ring has a round to itself.
      const bool due = round == 0 || (to == 0 ? round == 3 && count > 2 : round == 1 + from % 2);
      const std::vector<int> members = round == 0 ? ranks_of(from) : std::vector{ranks_of(from)[0], ranks_of(to)[0]};
      if (!due || members.size() < 2 || std::ranges::count(members, world.rank()) == 0) continue;
      const LinkFacts link = measure_link(*world.split(members), from, to);
      if (members[0] == world.rank()) measured = link;
    }
    for (const LinkFacts& link : gather_values(world, measured)) {
      if (link.microseconds > 0) links.push_back(link);
    }
  }
  return links;
}

void print_network(const comm::Description& group) {
  if (!group.provider.empty()) std::printf("libfabric's provider is %s.\n", group.provider.c_str());
  if (group.transports.empty() || group.transports.back() == "shm") return;
  std::printf("Traffic between hosts is %s.\n",
              group.encryption.empty() ? "not encrypted" : ("encrypted with " + group.encryption).c_str());
}

void print_ranks(const std::vector<RankFacts>& ranks) {
  int machine_width = 7;
  int address_width = 7;
  int links_width = 5;
  for (const RankFacts& rank : ranks) {
    machine_width = std::max(machine_width, static_cast<int>(rank.member.machine.size()));
    address_width = std::max(address_width, static_cast<int>(rank.member.address.size()));
    links_width = std::max(links_width, static_cast<int>(rank.links.size()));
  }
  std::printf("\nrank  host  %-*s  %-*s  %-*s  instructions  threads  cores\n", machine_width, "machine", address_width,
              "address", links_width, "links");
  for (const RankFacts& rank : ranks) {
    std::printf("%4d  %4d  %-*s  %-*s  %-*s  %-12s  %7s  %zu (%s)\n", rank.member.name, rank.member.host, machine_width,
                rank.member.machine.c_str(), address_width, rank.member.address.c_str(), links_width,
                rank.links.c_str(), rank.instruction_set.c_str(),
                rank.threads > 0 ? std::to_string(rank.threads).c_str() : "unset", rank.cpus.size(),
                ranges(rank.cpus).c_str());
  }
}

void print_link(const std::string& name, const std::string& transport, const LinkFacts& link) {
  std::printf("%-28s  %-9s  %12.1f  %16.2f\n", name.c_str(), transport.c_str(), link.microseconds,
              link.gigabytes_per_second);
}

}  // namespace

void doctor(const DoctorOptions& options) {
  const Launch launch = read_launch();
  const auto timeout =
      std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(options.timeout_seconds));
  const bool prints = launch.rank == 0;
  if (prints) {
    std::printf("shoal %s, torch %s, launcher: %s\n", SHOAL_VERSION, TORCH_VERSION,
                launch.launcher == "torchrun" ? "torchrun or shoal run" : launch.launcher.c_str());
    if (launch.size > 1) std::printf("The ranks meet at %s, port %d.\n", launch.store_host.c_str(), launch.store_port);
    std::fflush(stdout);
  }
  const auto world = connect(launch, {.group = {.eager = true, .timeout = timeout}});
  const comm::Description description = world->describe();
  JobFacts job{.ranks = examine_ranks(*world)};
  if (prints) {
    std::printf("%s.\n", summary(description).c_str());
    print_network(description);
    print_ranks(job.ranks);
    std::fflush(stdout);
  }
  const LinkFacts whole = measure_link(*world, 0, 0);
  job.links = examine_links(*world, job.ranks);
  if (!prints) return;

  if (world->size() > 1) {
    std::printf("\n%-28s  transport  latency (us)  bandwidth (GB/s)\n", "all-reduce");
    print_link("over the whole job", join(description.transports, "+"), whole);
    for (const LinkFacts& link : job.links) {
      print_link(name_of(link), link.from_host == link.to_host ? "shm" : description.transports.back(), link);
    }
  }
  const std::vector<std::string> findings = diagnose(job);
  std::printf("\n%s\n", findings.empty() ? "Nothing looks wrong or slow." : "Findings:");
  for (const std::string& finding : findings) std::printf("- %s\n", finding.c_str());
}

}  // namespace shoal::cli
