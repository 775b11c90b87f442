#pragma once

#include <string>
#include <vector>

#include "comm/net/roster.hpp"
#include "comm/settings.hpp"

namespace shoal::comm {

/// Opens the endpoints that a rank might need between hosts, and keeps those that the whole job can use.
class Transports {
 public:
  /// Throws if a transport or an interface that the settings name cannot be had.
  explicit Transports(const Settings& settings);

  /// With no anchor yet.
  const Card& card() const { return card_; }
  const Endpoints& endpoints() const { return endpoints_; }

  /// Hardware may be there and lead nowhere, so a guest tries to reach rank 0 before it shows its card. It never
  /// blocks, and returns true once the card is final.
  bool try_libfabric(const Invitation& invitation, Milliseconds limit);
  void append_to(std::vector<pollfd>& descriptors) const;

  /// Why a rank with that card cannot be in a job with this one, as words to follow its name. Empty if it can.
  std::string conflict_with(const Card& other) const;
  /// For a roster that has all cards. Returns a warning if the job cannot use RDMA hardware that it has.
  std::string choose(Roster& roster) const;

 private:
  void open_libfabric();

  const Settings& settings_;
  Card card_;
  Endpoints endpoints_;
  std::string device_;
  std::shared_ptr<Endpoint> untried_;  // Without encryption: all that it sends is its own address.
  std::unique_ptr<Connection> trial_;
  Instant trial_start_;
};

struct LibfabricChoice {
  bool used = false;
  std::string warning;
};
/// All ranks have the same cards, and so choose alike.
LibfabricChoice choose_libfabric(const std::vector<Card>& cards, const std::vector<int>& names);

}  // namespace shoal::comm
