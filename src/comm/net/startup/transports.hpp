#pragma once

#include <string>
#include <vector>

#include "comm/net/roster.hpp"
#include "comm/settings.hpp"

namespace shoal::comm {

/// Opens the endpoints that a rank might need between hosts, and keeps those that the job turns out to need.
class Transports {
 public:
  /// Throws if a transport or an interface that the settings name cannot be had.
  explicit Transports(const Settings& settings);

  /// With no host leader yet.
  const Card& card() const { return card_; }
  /// On the first link, and in the clear.
  std::unique_ptr<Connection> dial(const Address& address) const;

  /// Hardware may be there and lead nowhere, so a joiner tries to reach rank 0 before it shows its card. It never
  /// blocks, and returns true once the card is final.
  bool try_libfabric(const Invitation& invitation, Milliseconds limit);
  void append_to(std::vector<pollfd>& descriptors) const;

  /// Why a rank with that card cannot be in a job with this one, as words to follow its name. Empty if it can.
  std::string conflict_with(const Card& other) const;
  /// Gives its endpoints to a roster that has all cards and its credentials. A job on one host gets none.
  void equip(Roster& roster) const;

 private:
  void open_libfabric();

  const Settings& settings_;
  Card card_;
  Endpoints endpoints_;
  bool tried_ = false;
  std::unique_ptr<Connection> trial_;  // All that it sends is this rank's own address.
  Instant trial_start_;
};

}  // namespace shoal::comm
