#pragma once

#include <algorithm>
#include <bit>
#include <map>
#include <vector>

namespace shoal::comm {

/// How a group's members lie on hosts, and the one tree in which hosts combine.
///
/// A *lane* is the same position on every host. There are as many lanes as the smallest host has members, and the
/// member at position j belongs to lane j mod lanes. The first member of a lane on a host is its *leader* there.
///
/// The tree has a power of two of *nodes*. A node is one host, or a host and the next one, whose
/// contribution is *folded* in first. Nodes then combine at distances 1, 2, 4 and so on, the lower one first.
class Topology {
 public:
  /// `places` has one value for each member, which is equal for those that share a host.
  explicit Topology(const std::vector<int>& places) {
    std::map<int, int> host_at;
    for (const int place : places) {
      const int host = host_at.try_emplace(place, hosts()).first->second;
      if (host == hosts()) members_.emplace_back();
      members_[host].push_back(static_cast<int>(host_of_.size()));
      host_of_.push_back(host);
    }
    lanes_ = static_cast<int>(std::ranges::min(members_, {}, &std::vector<int>::size).size());
  }

  int hosts() const { return static_cast<int>(members_.size()); }
  int host_of(int member) const { return host_of_[member]; }
  const std::vector<int>& members_on(int host) const { return members_[host]; }
  int lanes() const { return lanes_; }

  int nodes() const { return static_cast<int>(std::bit_floor(members_.size())); }
  int node_of(int host) const { return host < 2 * folded_hosts() ? host / 2 : host - folded_hosts(); }
  /// For `nodes()` this gives `hosts()`, so that node k has the hosts from first_host(k) up to first_host(k + 1).
  int first_host(int node) const { return node < folded_hosts() ? 2 * node : node + folded_hosts(); }
  bool is_folded(int host) const { return host != first_host(node_of(host)); }
  bool has_folded_host(int host) const { return host < 2 * folded_hosts() && !is_folded(host); }

  /// Calls `visit` with each member of a lane on the hosts from `first` up to `last`.
  template <class Visit>
  void for_each_in_lane(int lane, int first, int last, Visit visit) const {
    for (int host = first; host < last && lane < lanes_; ++host) {
      for (int position = lane; position < std::ssize(members_[host]); position += lanes_)
        visit(members_[host][position]);
    }
  }

 private:
  int folded_hosts() const { return hosts() - nodes(); }

  std::vector<std::vector<int>> members_;
  std::vector<int> host_of_;
  int lanes_ = 1;
};

}  // namespace shoal::comm
