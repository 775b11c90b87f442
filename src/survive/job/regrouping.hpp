#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <optional>
#include <string>

#include "shoal/backend/launch.hpp"
#include "survive/job/group_aborter.hpp"
#include "survive/job/hosts.hpp"
#include "survive/job/recovery.hpp"
#include "survive/job/store_host.hpp"

namespace shoal::survival {

/// The processes that live go on. They give their groups up and arrive at their keepers, the hosts agree on the
/// members, and each member takes its new rank. It must never be destroyed, because of its GroupAborter.
class Regrouping : public Recovery {
 public:
  /// `member` is kNoMember for a spare. `vote_poll` is for Hosts::has_fault, as in GroupAborter.
  Regrouping(Session& session, std::unique_ptr<KeeperClient> keeper, int member, std::chrono::milliseconds vote_poll);

  Action begin() override;
  Action fail(const Failure& failure) override;
  Action finish() override;
  void end() override;
  void watch(const c10::intrusive_ptr<c10d::Backend>& backend) override { aborter_.watch(backend); }
  void note_groups_made() override { watched_member_ = kNoMember; }
  void note_leaving(const std::vector<int>& ranks) override;
  bool can_restore() const override { return session_.is_inside; }
  KeeperClient* keeper() override { return keeper_.get(); }

 protected:
  /// Returns the keeper's answer.
  protocol::Message arrive(protocol::Reason reason, int port, std::chrono::milliseconds timeout);
  /// With `is_suspect`, this rank's error is the program's own unless some rank turns out to be lost.
  Action regroup(protocol::Reason reason, std::chrono::milliseconds timeout, bool is_suspect = false);
  /// Nothing if the first member's store does not answer.
  std::optional<Action> take_rank(const Membership& members);
  /// At the function's end. False if a fault comes first.
  virtual bool wait_for_other_hosts() { return true; }

  Session& session_;
  std::unique_ptr<KeeperClient> keeper_;
  /// The aborter uses these two while it is armed.
  std::shared_ptr<Hosts> hosts_ = std::make_shared<Hosts>();
  StoreHost stores_;
  Membership members_;
  /// What the launcher said at the job's start, unless that is `shoal run`.
  Launch launch_;
  GroupAborter aborter_;

 private:
  void give_groups_up();
  /// For a function that restores nothing, which would otherwise say so.
  void report_rerun();
  Membership agree(const Membership& local, std::chrono::milliseconds timeout);

  int member_;
  /// Until the groups are made, nothing else would notice that a whole host has ended.
  std::atomic<int> watched_member_ = kNoMember;
  /// The last error, which stands for the loss if no rank was lost.
  std::string cause_;
};

}  // namespace shoal::survival
