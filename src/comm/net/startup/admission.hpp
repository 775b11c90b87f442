#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "comm/net/messages.hpp"
#include "comm/settings.hpp"
#include "comm/transport/connection.hpp"
#include "comm/transport/tls/proof.hpp"
#include "shoal/comm/store.hpp"

namespace shoal::comm {

Authentication authentication_of(const Settings& settings);

/// How a rank and rank 0 prove to each other that they belong to one attempt at forming a group.
///
/// With a key file, that is by the key. Otherwise each makes an identity and lists its fingerprint in the store, so a
/// reader of the store learns nothing that admits it. Ranks of rank 0's host need neither: they come through a Unix
/// socket, where the kernel vouches for their user. So OpenSSL is loaded only once another host takes part.
class Admission {
 public:
  /// `prefix` is for keys in the store.
  Admission(const Settings& settings, Store& store, const std::string& prefix, std::uint64_t job);

  std::uint64_t job() const { return job_; }
  /// The name of that Unix socket. Empty if the settings rule it out.
  std::string local_name() const;
  /// For a TCP connection between a rank and rank 0. Throws openssl::Unusable.
  std::unique_ptr<Connection> secure(std::unique_ptr<Connection> plain, Side side);

  /// Why this rank cannot join, as far as the invitation shows. The second is for a connection that has ended.
  std::optional<Fault> objection_to(const Invitation& invitation) const;
  std::optional<Fault> objection_to(const Connection& connection) const;

  /// A rank that cannot join has only the store to tell rank 0 why.
  void complain(const Fault& fault);
  std::optional<Fault> complaint() const;

 private:
  Fault fault_with_root(ErrorKind kind, const std::string& verb, const std::string& rest) const;

  const Settings& settings_;
  Store& store_;
  std::string prefix_;
  std::uint64_t job_;
  std::shared_ptr<const Identity> identity_;
};

}  // namespace shoal::comm
