#pragma once

#include <cstddef>

#include "comm/hosts/cluster.hpp"

namespace shoal::comm {

/// The stages of a pipeline that fill a window's outputs on all ranks. Every byte is received straight into them.
///
///   0             send delegations to the helpers
///   1 to levels   trade along the levels, from the top down
///   levels + 1    share the lanes inside the host
class LaneGatherer {
 public:
  /// Who has a host's own lists at the start.
  enum class Start : std::uint8_t {
    Host,     ///< All its ranks.
    Shared,   ///< All its ranks, which share the outputs. Then the last stage has nothing to do.
    Leaders,  ///< The leader of each lane. Then no host delegates, and the first stage sends nothing.
  };

  LaneGatherer(Cluster& cluster, Watch& watch, const Routes& routes, Start start)
      : cluster_(cluster), watch_(watch), routes_(routes), start_(start) {}

  static int stages(const Routes& routes) { return static_cast<int>(routes.size()) + 2; }
  void step(std::size_t index, int stage, Batch& batch);

 private:
  void delegate(Window& window, Batch& batch) const;
  void trade(const Window& window, const Level& level, Batch& batch) const;
  void share_lanes(const Window& window) const;

  Cluster& cluster_;
  Watch& watch_;
  const Routes& routes_;
  Start start_;
};

/// Takes all of `outputs` through those stages, window by window. It is a part of a call, for after the agreement.
void gather_between_hosts(Cluster& cluster, Watch& watch, const ExtentLists& outputs, const Routes& routes,
                          LaneGatherer::Start start = LaneGatherer::Start::Host);

}  // namespace shoal::comm
