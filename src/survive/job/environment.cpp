#include "survive/job/environment.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "comm/os/process.hpp"

namespace shoal::survival {
namespace {

struct Position {
  int rank = 0;
  int size = 0;
  int local_rank = 0;
  int local_size = 0;
  int host = 0;
  int hosts = 0;
};

Position position_of(int member, const Membership& members, const Hosts& hosts) {
  Position position{rank_among(members, member), static_cast<int>(members.size())};
  std::vector<std::string> seen;
  for (const auto& [other, port] : members) {
    if (std::ranges::count(seen, hosts.host_of(other)) == 0) seen.push_back(hosts.host_of(other));
    if (!hosts.is_local(other)) continue;
    ++position.local_size;
    position.local_rank += other < member ? 1 : 0;
  }
  position.host = static_cast<int>(std::ranges::find(seen, hosts.host_of(member)) - seen.begin());
  position.hosts = static_cast<int>(seen.size());
  return position;
}

/// Frameworks read these in preference to RANK and its kin.
std::vector<std::pair<const char*, int>> aliases_of(const std::string& launcher, const Position& at) {
  if (launcher == "slurm") {
    return {{"SLURM_PROCID", at.rank},
            {"SLURM_NTASKS", at.size},
            {"SLURM_NPROCS", at.size},
            {"SLURM_STEP_NUM_TASKS", at.size},
            {"SLURM_LOCALID", at.local_rank},
            {"SLURM_NODEID", at.host},
            {"SLURM_NNODES", at.hosts},
            {"SLURM_STEP_NUM_NODES", at.hosts},
            {"PMI_RANK", at.rank},
            {"PMI_SIZE", at.size}};
  }
  if (launcher == "mpirun") {
    return {{"OMPI_COMM_WORLD_RANK", at.rank},
            {"OMPI_COMM_WORLD_SIZE", at.size},
            {"OMPI_COMM_WORLD_LOCAL_RANK", at.local_rank},
            {"OMPI_COMM_WORLD_LOCAL_SIZE", at.local_size},
            {"PMI_RANK", at.rank},
            {"PMI_SIZE", at.size},
            {"MPI_LOCALRANKID", at.local_rank},
            {"MPI_LOCALNRANKS", at.local_size}};
  }
  return {{"NODE_RANK", at.host}, {"GROUP_RANK", at.host}, {"GROUP_WORLD_SIZE", at.hosts}};
}

}  // namespace

std::map<std::string, std::string> environment_for(int member, const Membership& members, const Hosts& hosts,
                                                   const Launch& first) {
  const Position at = position_of(member, members, hosts);
  // A launcher may have reasons of its own for a local rank, such as one visible device for each process.
  const bool is_whole = first.launcher != "none" && at.size == first.size;
  std::map<std::string, std::string> variables{
      {"RANK", std::to_string(at.rank)},
      {"WORLD_SIZE", std::to_string(at.size)},
      {"LOCAL_RANK", std::to_string(is_whole ? first.local_rank : at.local_rank)},
      {"LOCAL_WORLD_SIZE", std::to_string(at.local_size)},
      {"MASTER_ADDR", hosts.address(members.begin()->first)}};
  if (at.size >= first.size) return variables;
  for (const auto& [name, value] : aliases_of(first.launcher, at)) {
    if (!comm::environment_value(name).empty()) variables[name] = std::to_string(value);
  }
  return variables;
}

}  // namespace shoal::survival
