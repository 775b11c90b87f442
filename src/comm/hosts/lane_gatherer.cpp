#include "comm/hosts/lane_gatherer.hpp"

namespace shoal::comm {

void LaneGatherer::step(std::size_t index, int stage, Batch& batch) {
  Window& window = cluster_.workspace.window(index);
  const int levels = static_cast<int>(routes_.size());
  if (stage > levels) return share_lanes(window);
  if (!cluster_.leads_lane()) return;
  if (stage == 0) return delegate(window, batch);
  trade(window, routes_[levels - stage], batch);
}

void LaneGatherer::delegate(Window& window, Batch& batch) const {
  window.owned.clear();
  window.counts.clear();
  for (int host = 0; host < cluster_.topology.hosts(); ++host) {
    window.owned.open();
    cluster_.add_lane(window.owned, window.outputs, cluster_.position(), host, host + 1);
    window.counts.push_back(window.owned.bytes(host));
  }
  window.shares.plan(window.counts, start_ != Start::Leaders && routes_.size() == 1);
  for (const Shares::Delegation& delegation : window.shares.delegations()) {
    if (delegation.owner == cluster_.my_host)
      Shares::add_delegation(batch.send_to(cluster_.counterpart_on(delegation.helper)), delegation, window.owned, 1);
    if (delegation.helper == cluster_.my_host)
      Shares::add_delegation(batch.receive_from(cluster_.counterpart_on(delegation.owner)), delegation, window.owned,
                             1);
  }
}

void LaneGatherer::trade(const Window& window, const Level& level, Batch& batch) const {
  for (const Level::Trade& trade : level.trades) {
    ExtentLists& out = batch.send_to(cluster_.counterpart_on(trade.host));
    for (const int at : trade.taken) window.shares.add_block(out, level.kept[at], window.owned, 1, trade.host);
  }
  for (const Level::Trade& trade : level.trades) {
    ExtentLists& in = batch.receive_from(cluster_.counterpart_on(trade.host));
    for (const int block : trade.given) window.shares.add_block(in, block, window.owned, 1, cluster_.my_host);
  }
}

void LaneGatherer::share_lanes(const Window& window) const {
  if (cluster_.host.channel.size() == 1 || start_ == Start::Shared) return;
  const int host = cluster_.my_host;
  ExtentLists& lanes = cluster_.local;
  lanes.clear();
  for (int lane = 0; lane < cluster_.host.channel.size(); ++lane) {
    lanes.open();
    cluster_.add_lane(lanes, window.outputs, lane, 0, host);
    cluster_.add_lane(lanes, window.outputs, lane, start_ == Start::Host ? host + 1 : host, cluster_.topology.hosts());
  }
  if (!lanes.all().empty()) all_gather(cluster_.host, watch_, lanes[cluster_.position()], lanes);
}

void gather_between_hosts(Cluster& cluster, Watch& watch, const ExtentLists& outputs, const Routes& routes,
                          LaneGatherer::Start start) {
  const std::size_t windows = cluster.windows_for(bytes_in(outputs.all()), cluster.is_even(outputs));
  WindowCutter cutter(outputs, 1, windows);
  LaneGatherer gatherer(cluster, watch, routes, start);
  cluster.workspace.prepare(LaneGatherer::stages(routes));
  cluster.exchanger.pipeline(watch, windows, LaneGatherer::stages(routes), Pacing::Answered,
                             [&](std::size_t index, int stage, Batch& batch) {
                               if (stage == 0) cutter.cut_next(cluster.workspace.window(index).outputs);
                               gatherer.step(index, stage, batch);
                             });
}

}  // namespace shoal::comm
