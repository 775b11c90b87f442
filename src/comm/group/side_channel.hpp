#pragma once

#include <memory>
#include <string>
#include <vector>

#include "comm/transport/buffered_connection.hpp"
#include "shoal/comm/options.hpp"
#include "shoal/comm/store.hpp"

namespace shoal::comm {

class Acceptor;
struct Roster;

/// Connections between a job's ranks that belong to no group, and so outlast the failure of any. They keep everyone
/// else out. A listener is known by its rank's address and a *port*.
///
/// On one host it is a Unix socket, which only this user can reach, and the port is a number in its name. Between hosts
/// it has the opening and the TLS of a group's connections.
class SideChannel {
 public:
  /// For a job on one host.
  SideChannel();
  /// All ranks meet as for a group, but only for the credentials that this gives them.
  SideChannel(Store& store, int rank, int size, const Options& options);
  explicit SideChannel(Roster roster);

  /// This rank's, as a number.
  std::string address() const;

  /// Listens on a free port, and never blocks.
  class Listener {
   public:
    explicit Listener(const SideChannel& channel);
    int port() const { return port_; }
    void append_to(std::vector<pollfd>& descriptors) const;
    /// The connections that have proved themselves since the last call.
    std::vector<std::unique_ptr<Connection>> accept();

   private:
    std::shared_ptr<Acceptor> acceptor_;
    int port_ = 0;
  };

  /// `address` is numeric. Empty, with errno set, if it has failed already.
  Descriptor begin_connecting(const std::string& address, int port) const;
  /// The same, with TLS and the opening. It is not attached if it has failed already.
  BufferedConnection connect(const std::string& address, int port) const;

 private:
  std::shared_ptr<const Roster> roster_;
};

}  // namespace shoal::comm
