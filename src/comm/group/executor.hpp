#pragma once

#include <memory>
#include <optional>

#include "comm/group/fabric.hpp"
#include "comm/group/plan.hpp"
#include "comm/hosts/cluster.hpp"

namespace shoal::comm {

/// Carries out one group's plans, one at a time. It sets up the group's shared memory in the first.
class Executor {
 public:
  Executor(Fabric& fabric, Health& health);

  const Topology& topology() const { return topology_; }

  /// Throws nothing but the group's Error. Returns the region that an AllocateShared call made.
  std::shared_ptr<Mapping> execute(const CallPlan& plan, Milliseconds timeout, bool on_callers_thread);

  /// Between calls, on one host. Says that this rank has reached `call`, and returns whether all members have.
  bool meets_everyone_at(std::uint64_t call) const {
    if (host_) host_->channel.enter(call);
    return host_ && host_->channel.all_have_entered(call);
  }

 private:
  std::shared_ptr<Mapping> dispatch(const CallPlan& plan, Watch& watch);
  void barrier(Watch& watch);
  void gather_all(Watch& watch, ExtentList input, const ExtentLists& outputs);
  void gather_any_size(Watch& watch, std::vector<std::vector<std::byte>>& blocks);
  void exchange_blocks(const CallPlan& plan, Watch& watch);
  std::vector<std::uint64_t> gather_words(Watch& watch, std::vector<std::uint64_t> mine);
  [[noreturn]] void report_sizes(const CallPlan& plan, Watch& watch);

  Fabric& fabric_;
  Health& health_;
  Topology topology_;
  std::optional<Host> host_;
  std::optional<Cluster> cluster_;
};

}  // namespace shoal::comm
