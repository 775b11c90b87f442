#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "shoal/backend/launch.hpp"
#include "survive/job/hosts.hpp"
#include "survive/store/store_server.hpp"

namespace shoal::survival {

/// How the hosts of a job agree on who goes on, where no launcher does that for them.
///
/// Every rank serves a store. After a fault all post their keeper's list of members in that of the lowest member that
/// answers, and the first result that is written there stands. It needs more than half of the hosts that the job began
/// with, or half and the first, so two sides of a partition never both have one. Hosts that have left on notice do not
/// count.
class Election final : public Hosts {
 public:
  /// All ranks call it. `port` is that of its candidate for the first run's store.
  Election(const Launch& launch, const comm::SideChannel& channel, const std::string& host, int port);

  const Membership& first_members() const { return first_members_; }
  std::string address(int member) const override { return voters_.at(member).address; }
  bool is_local(int member) const override { return voters_.at(member).host == voters_.at(member_).host; }
  std::string host_of(int member) const override { return voters_.at(member).host; }
  /// The last member of the fullest host, since a host with no rank takes its memory with it.
  int least_missed(const Membership& members) const override;

  Result agree(const Membership& local, const Membership& last, std::chrono::milliseconds timeout) override;
  void note_left(int member) override { left_.insert(host_of(member)); }
  bool has_left(int member) const override { return left_.contains(host_of(member)); }
  void veto(const std::string& why, const Membership& last) const override;
  bool has_fault(int watched) const override;
  /// Returns true once all of `last` have called it, and false if one is lost or `gives_up` first. A member that
  /// has not answered for `timeout` is lost, and one that is only busy for so long is named.
  bool finish(const Membership& last, std::chrono::milliseconds timeout, const std::function<bool()>& gives_up) const;

 private:
  struct Voter {
    std::string host;
    std::string address;
    int port = 0;
    int candidate_port = 0;
    auto fields() { return std::tie(host, address, port, candidate_port); }
  };

  /// Whether another host has begun the next vote, or vetoed it.
  bool is_called() const;
  c10::intrusive_ptr<c10d::Store> join(int member) const;
  /// Those of `members` whose stores take a connection.
  std::vector<int> answering(const Membership& members) const;
  /// Writes to the store of the first of `members` on each host.
  void tell_hosts(const std::vector<int>& members, const std::string& key, const std::string& value) const;
  /// Whether all that are `awaited` answer. If so, one rank of the job names those that are busy.
  bool call_roll(const Membership& awaited, const Membership& last) const;
  Result meet(c10d::Store& store, const Membership& local, const Membership& last,
              std::chrono::milliseconds timeout) const;
  Result count(const std::map<std::string, Membership>& posted) const;

  int member_;
  comm::SideChannel channel_;
  std::unique_ptr<StoreServer> own_store_;
  std::vector<Voter> voters_;
  Membership first_members_;
  std::set<std::string> left_;
  std::atomic<std::int64_t> votes_ = 0;
};

}  // namespace shoal::survival
