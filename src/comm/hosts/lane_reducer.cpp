#include "comm/hosts/lane_reducer.hpp"

#include <algorithm>
#include <array>
#include <bit>

namespace shoal::comm {
namespace {

std::size_t bytes_kept(const Window& window, const Level& level) {
  std::size_t bytes = 0;
  for (const int block : level.kept) bytes += window.held.bytes(block);
  return bytes;
}

Extent part_of(const Extent& whole, std::size_t offset, std::size_t bytes) { return {whole.data + offset, bytes}; }

}  // namespace

void LaneReducer::step(std::size_t index, int stage, Batch& batch) {
  Window& window = cluster_.workspace.window(index);
  Buffers& buffers = cluster_.workspace.buffers(index, stage);
  const int levels = static_cast<int>(routes_.size());
  if (stage == 0) sum_inside_host(window, buffers);
  if (stage > levels) deliver(window);
  if (stage > levels || !cluster_.leads_lane()) return;
  if (stage == levels) return finish_block(window, buffers, batch);
  if (stage > 0) keep_sums(window, routes_[stage - 1], buffers);
  trade(window, routes_[stage], buffers, batch);
}

void LaneReducer::sum_inside_host(Window& window, Buffers& buffers) {
  const int hosts = cluster_.topology.hosts();
  ExtentLists& lanes = cluster_.local;
  lanes.clear();
  for (int lane = 0; lane < cluster_.host.channel.size(); ++lane) {
    lanes.open();
    cluster_.add_lane(lanes, window.inputs, lane, 0, hosts);
  }
  const std::size_t input_size = size_of(formulas_.input());
  const std::size_t size = size_of(leaf_);
  WeightedFormula weighted = formulas_.inside;
  weighted.formula.output = leaf_;
  const bool input_is_sum = lanes.size() == 1 && leaf_ == formulas_.input() && weighted.premultiply == 1.0 &&
                            std::ranges::all_of(lanes.all(), &Extent::data);
  const Extent sums = buffers.sums.take(input_is_sum ? 0 : lanes.bytes(cluster_.position()) / input_size * size);
  if (!input_is_sum) reduce_scatter(cluster_.host, watch_, lanes, {&sums, 1}, weighted);
  window.written = false;
  if (!cluster_.leads_lane()) return;

  Cursor source(input_is_sum ? lanes[0] : ExtentList(&sums, 1));
  window.counts.assign(hosts, 0);
  window.owned.clear();
  for (int host = 0; host < hosts; ++host) {
    cluster_.topology.for_each_in_lane(cluster_.position(), host, host + 1, [&](int member) {
      window.counts[host] += window.inputs.bytes(member) / input_size;
    });
    window.owned.open().add(source, window.counts[host] * size);
  }
  window.shares.plan(window.counts, may_delegate_ && routes_.size() == 1);
  window.held.clear();
  for (int block = 0; block < hosts; ++block) {
    window.held.open();
    window.shares.add_block(window.held, block, window.owned, size);
  }
}

// What comes in is laid out by branch, and within a branch in the order of the kept blocks.
void LaneReducer::trade(Window& window, const Level& level, Buffers& buffers, Batch& batch) {
  sizes_.assign(1, 0);
  for (const int block : level.kept) sizes_.push_back(sizes_.back() + window.held.bytes(block));
  window.incoming = buffers.incoming.take(level.branches * sizes_.back());
  for (const Level::Trade& trade : level.trades) {
    ExtentLists& out = batch.send_to(cluster_.counterpart_on(trade.host));
    for (const int block : trade.given) out.add(window.held[block]);
  }
  for (const Level::Trade& trade : level.trades) {
    ExtentLists& in = batch.receive_from(cluster_.counterpart_on(trade.host));
    for (const int at : trade.taken)
      in.add(part_of(window.incoming, trade.branch * sizes_.back() + sizes_[at], sizes_[at + 1] - sizes_[at]));
  }
}

/// Joins the branches' sums as Topology's tree does. The last addition is by the formula `last`.
void LaneReducer::sum_level(const Window& window, const Level& level, const Formula& last, ExtentList output) {
  ExtentLists& mine = cluster_.local;
  mine.clear();
  mine.open();
  for (const int block : level.kept) mine.add(window.held[block]);
  const bool widens = type_at(level) != formulas_.accumulator;
  const std::size_t bytes = widens ? formulas_.widen(mine.bytes(0)) : mine.bytes(0);
  const Extent space = widens ? cluster_.incoming.take(level.branches * bytes) : window.incoming;

  // Each branch has a place, which for this host's own is free. The sum of two goes to the place of the lower.
  places_.resize(level.branches);
  sums_.clear();
  rooms_.clear();
  for (int branch = 0; branch < level.branches; ++branch) {
    places_[branch] = part_of(space, branch * bytes, bytes);
    const ExtentList place(&places_[branch], 1);
    const Extent came = part_of(window.incoming, branch * mine.bytes(0), mine.bytes(0));
    const bool is_mine = branch == level.my_branch;
    if (widens) cluster_.combine(formulas_.inside.formula, {is_mine ? mine[0] : ExtentList(&came, 1)}, place);
    sums_.push_back(is_mine && !widens ? mine[0] : place);
    rooms_.push_back(branch);
  }
  while (sums_.size() > 2) {
    const std::size_t fewer = std::bit_floor(sums_.size() - 1);
    const std::size_t pairs = sums_.size() - fewer;
    for (std::size_t to = 0; to < fewer; ++to) {
      const std::size_t from = to + std::min(to, pairs);
      const ExtentList place(&places_[rooms_[from]], 1);
      if (to < pairs) cluster_.combine(formulas_.between, {sums_[from], sums_[from + 1]}, place);
      sums_[to] = to < pairs ? place : sums_[from];
      rooms_[to] = rooms_[from];
    }
    sums_.resize(fewer);
  }
  cluster_.combine(last, {sums_[0], sums_[1]}, output);
}

void LaneReducer::keep_sums(Window& window, const Level& level, Buffers& buffers) {
  const auto widen = [&](std::size_t bytes) {
    return bytes / size_of(type_at(level)) * size_of(formulas_.accumulator);
  };
  const Extent sums = buffers.sums.take(widen(bytes_kept(window, level)));
  sum_level(window, level, formulas_.between, {&sums, 1});
  sizes_.assign(window.held.size(), 0);
  for (const int block : level.kept) sizes_[block] = widen(window.held.bytes(block));
  Cursor source({&sums, 1});
  window.held.clear();
  for (const std::size_t bytes : sizes_) window.held.open().add(source, bytes);
}

void LaneReducer::finish_block(Window& window, Buffers& buffers, Batch& batch) {
  const int host = cluster_.my_host;
  const std::vector<Shares::Delegation>& delegations = window.shares.delegations();
  const auto involves_me = [&](const Shares::Delegation& delegation) {
    return delegation.owner == host || delegation.helper == host;
  };
  if (std::ranges::none_of(delegations, involves_me) && only_leaders_have_inputs(window)) {
    sum_level(window, routes_.back(), formulas_.last, window.outputs[cluster_.me]);
    window.written = true;
    return;
  }

  const std::size_t size = size_of(formulas_.accumulator);
  const std::size_t kept = window.shares.kept_by(host);
  const std::size_t borrowed = window.held.bytes(host) / size_of(type_at(routes_.back())) - kept;
  const Extent space = buffers.sums.take((window.counts[host] + borrowed) * size);
  window.totals = part_of(space, 0, window.counts[host] * size);
  const std::array block = {part_of(space, 0, kept * size), part_of(space, window.totals.bytes, borrowed * size)};
  sum_level(window, routes_.back(), formulas_.between, std::span(block).subspan(kept == 0 ? 1 : 0));
  Cursor for_others({&block[1], 1});
  for (const Shares::Delegation& delegation : delegations) {
    if (delegation.helper == host)
      batch.send_to(cluster_.counterpart_on(delegation.owner)).add(for_others, delegation.count * size);
    if (delegation.owner == host)
      batch.receive_from(cluster_.counterpart_on(delegation.helper))
          .add(part_of(space, delegation.begin * size, delegation.count * size));
  }
}

bool LaneReducer::only_leaders_have_inputs(const Window& window) const {
  const std::span members(cluster_.topology.members_on(cluster_.my_host));
  return std::ranges::all_of(members.subspan(cluster_.topology.lanes()),
                             [&](int member) { return window.inputs.bytes(member) == 0; });
}

void LaneReducer::deliver(const Window& window) {
  if (window.written) return;
  const std::vector<int>& members = cluster_.topology.members_on(cluster_.my_host);
  const int lanes = cluster_.topology.lanes();
  const int position = cluster_.position();
  const auto bytes_for = [&](int other) { return formulas_.widen(window.inputs.bytes(members[other])); };
  const Extent mine = cluster_.leads_lane() ? part_of(window.totals, 0, bytes_for(position))
                                            : cluster_.incoming.take(bytes_for(position));
  if (!only_leaders_have_inputs(window)) {
    ExtentLists& out = cluster_.local;
    ExtentLists& in = cluster_.other;
    out.clear();
    in.clear();
    std::size_t offset = mine.bytes;
    for (int other = 0; other < std::ssize(members); ++other) {
      out.open();
      in.open();
      if (other != position && other % lanes == position) out.add(part_of(window.totals, offset, bytes_for(other)));
      if (other != position && position % lanes == other) in.add(mine);
      offset += out.bytes(other);
    }
    all_to_all(cluster_.host, watch_, out, in, formulas_.widen(window.inputs.longest()));
  }
  cluster_.combine(formulas_.last, {{&mine, 1}}, window.outputs[cluster_.me]);
}

}  // namespace shoal::comm
