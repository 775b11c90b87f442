#include "comm/hosts/cluster.hpp"

#include <algorithm>

#include "comm/choice.hpp"

namespace shoal::comm {

const Routes& Cluster::routes_for(std::size_t bytes, bool even) {
  const bool wide = worth_wide_routes(bytes / topology.lanes(), topology.hosts(), even, host.chunk_bytes);
  Routes& routes = routes_[wide ? 1 : 0];
  if (routes.empty()) routes = plan_routes(topology, my_host, wide ? Fan::Wide : Fan::Narrow);
  return routes;
}

bool Cluster::is_even(const ExtentLists& members) const {
  std::size_t total = 0;
  std::size_t most = 0;
  for (int each = 0; each < topology.hosts(); ++each) {
    std::size_t owned = 0;
    for (const int member : topology.members_on(each)) owned += members.bytes(member);
    total += owned;
    most = std::max(most, owned);
  }
  return most <= (total + total / 32) / topology.hosts();
}

std::size_t Cluster::windows_for(std::size_t bytes, bool even) const {
  const std::size_t all_lanes = window_bytes(topology.hosts(), even, host.chunk_bytes) * topology.lanes();
  return std::max<std::size_t>(1, (bytes + all_lanes - 1) / all_lanes);
}

void Cluster::combine(const Formula& formula, std::initializer_list<ExtentList> operands, ExtentList output) {
  operands_.clear();
  for (const ExtentList operand : operands) operands_.open().add(operand);
  Cursor target(output);
  host.kernels.reduce(formula, operands_, nullptr, target);
}

}  // namespace shoal::comm
