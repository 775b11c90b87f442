#include "comm/group/executor.hpp"

#include <algorithm>
#include <exception>

#include "comm/hash.hpp"
#include "comm/net/wording.hpp"

namespace shoal::comm {
namespace {

std::vector<int> leaders_of(const Roster& roster, const Members& members) {
  std::vector<int> leaders;
  leaders.reserve(members.size());
  for (const int rank : members.ranks) leaders.push_back(roster.cards[rank].leader);
  return leaders;
}

Extent only_extent(ExtentList list) { return list.empty() ? Extent() : list.front(); }

}  // namespace

Executor::Executor(Fabric& fabric, Health& health)
    : fabric_(fabric), health_(health), topology_(leaders_of(fabric.roster, health.members())) {}

std::shared_ptr<Mapping> Executor::execute(const CallPlan& plan, Milliseconds timeout, bool on_callers_thread) {
  const std::uint64_t call = plan.signature.number;
  health_.check({.call = call});
  health_.history().enter(plan.signature);
  Watch watch(health_, plan.signature, timeout, on_callers_thread);
  try {
    const int me = health_.members().me;
    if (!host_) host_.emplace(watch, fabric_.attachments, *fabric_.arena, topology_.members_on(topology_.host_of(me)));
    if (!cluster_ && topology_.hosts() > 1) cluster_.emplace(topology_, *host_, fabric_.messenger, me);
    host_->channel.enter(call);
    std::shared_ptr<Mapping> region = dispatch(plan, watch);
    health_.history().finish(call);
    return region;
  } catch (const std::exception& error) {
    if (host_) host_->channel.withdraw(call);
    // If the exception is the group's own, its verdict stands. Otherwise this rank is at fault, and the others must
    // not be left waiting for it.
    const int name = health_.members().my_name();
    throw health_.fail({ErrorKind::System,
                        rank_text(name) + " failed in call " + std::to_string(call) + ": " + error.what() + "\n  " +
                            plan.signature.to_string(),
                        {name}});
  }
}

std::shared_ptr<Mapping> Executor::dispatch(const CallPlan& plan, Watch& watch) {
  switch (plan.signature.kind) {
    case CallKind::Connect:
    case CallKind::Barrier:
      barrier(watch);
      break;
    case CallKind::AllocateShared: {
      barrier(watch);
      auto region = host_->channel.map_together(watch, "shoal-shared", std::max<std::size_t>(plan.signature.count, 1));
      barrier(watch);
      return region;
    }
    case CallKind::Broadcast:
      if (cluster_) {
        broadcast(*cluster_, watch, plan.root, plan.outputs);
        break;
      }
      [[fallthrough]];
    case CallKind::AllGather:
      gather_all(watch, plan.inputs[0], plan.outputs);
      break;
    case CallKind::AllGatherAnySize:
      gather_any_size(watch, *plan.blocks);
      break;
    case CallKind::AllGatherShared:
      if (cluster_) {
        all_gather_shared(*cluster_, watch, plan.outputs);
      } else {
        barrier(watch);
      }
      break;
    case CallKind::AllReduce:
    case CallKind::Reduce:
    case CallKind::ReduceScatter: {
      const bool scatters = plan.signature.kind == CallKind::ReduceScatter;
      const Extent input = only_extent(plan.inputs.all());
      const Extent output = only_extent(plan.outputs.all());
      if (cluster_ && scatters) {
        reduce_scatter(*cluster_, watch, plan.inputs, plan.outputs, plan.weighted);
      } else if (cluster_ && plan.signature.kind == CallKind::Reduce) {
        reduce(*cluster_, watch, plan.inputs, plan.outputs, plan.weighted);
      } else if (cluster_) {
        all_reduce(*cluster_, watch, input, output, plan.weighted);
      } else if (plan.signature.kind == CallKind::AllReduce) {
        all_reduce(*host_, watch, input, output, plan.weighted);
      } else {
        reduce_scatter(*host_, watch, plan.inputs, plan.outputs[0], plan.weighted);
      }
      break;
    }
    case CallKind::Gather:
    case CallKind::Scatter:
    case CallKind::AllToAll:
      exchange_blocks(plan, watch);
      break;
  }
  return nullptr;
}

void Executor::barrier(Watch& watch) {
  if (cluster_) {
    agree(*cluster_, watch);
  } else {
    host_->channel.step(watch);
  }
}

void Executor::gather_all(Watch& watch, ExtentList input, const ExtentLists& outputs) {
  if (cluster_) {
    all_gather(*cluster_, watch, input, outputs);
  } else {
    all_gather(*host_, watch, input, outputs);
  }
}

std::vector<std::uint64_t> Executor::gather_words(Watch& watch, std::vector<std::uint64_t> mine) {
  const int size = health_.members().size();
  std::vector<std::uint64_t> all(mine.size() * size);
  const Extent input{reinterpret_cast<std::byte*>(mine.data()), mine.size() * sizeof(std::uint64_t)};
  ExtentLists outputs;
  for (int member = 0; member < size; ++member)
    outputs.open().add({reinterpret_cast<std::byte*>(&all[member * mine.size()]), input.bytes});
  gather_all(watch, {&input, 1}, outputs);
  return all;
}

void Executor::gather_any_size(Watch& watch, std::vector<std::vector<std::byte>>& blocks) {
  const int me = health_.members().me;
  const std::vector<std::uint64_t> sizes = gather_words(watch, {blocks[me].size()});
  ExtentLists outputs;
  for (std::size_t member = 0; member < blocks.size(); ++member) {
    blocks[member].resize(sizes[member]);
    outputs.open().add({blocks[member].data(), sizes[member]});
  }
  gather_all(watch, outputs[me], outputs);
}

// No rank knows all the sizes, so the signature cannot cover them. Instead each pair's size is hashed by both its
// sender and its receiver, with opposite signs, and the hashes of all ranks must cancel.
void Executor::exchange_blocks(const CallPlan& plan, Watch& watch) {
  const Members& members = health_.members();
  std::uint64_t balance = 0;
  for (int other = 0; other < members.size(); ++other) {
    balance += Hash().add(members.me).add(other).add(plan.inputs.bytes(other)).value();
    balance -= Hash().add(other).add(members.me).add(plan.outputs.bytes(other)).value();
  }
  const std::vector<std::uint64_t> all = gather_words(watch, {balance, plan.inputs.longest()});
  std::uint64_t total = 0;
  std::uint64_t longest = 0;
  for (std::size_t at = 0; at < all.size(); at += 2) {
    total += all[at];
    longest = std::max(longest, all[at + 1]);
  }
  if (total != 0) report_sizes(plan, watch);
  if (cluster_) {
    exchange_with_all(*cluster_, watch, plan.inputs, plan.outputs);
  } else {
    all_to_all(*host_, watch, plan.inputs, plan.outputs, longest);
  }
}

void Executor::report_sizes(const CallPlan& plan, Watch& watch) {
  const bool in_bytes = plan.signature.bytes.has_value();
  const auto gather_counts = [&](const ExtentLists& lists) {
    std::vector<std::uint64_t> counts(lists.size());
    for (int other = 0; other < lists.size(); ++other)
      counts[other] = lists.bytes(other) / (in_bytes ? 1 : size_of(plan.signature.type));
    return gather_words(watch, std::move(counts));
  };
  const std::vector<std::uint64_t> sent = gather_counts(plan.inputs);
  const std::vector<std::uint64_t> expected = gather_counts(plan.outputs);
  throw health_.fail(blame_sizes(plan.signature.number, plan.signature.to_string(), sent, expected, plan.root,
                                 health_.members().names, in_bytes ? "bytes" : "count"));
}

}  // namespace shoal::comm
