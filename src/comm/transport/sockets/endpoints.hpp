#pragma once

#include <memory>
#include <string>

#include "comm/os/socket.hpp"
#include "comm/transport/connection.hpp"

/// The transport over TCP and Unix sockets.
namespace shoal::comm {

/// Null, with errno unchanged, for an empty descriptor.
std::unique_ptr<Connection> connection_over(Descriptor socket);

/// Listens on a free port of `address`, which it writes there. With `dials_from_there`, its own connections have that
/// source too, so that a machine which routes by source keeps its links apart.
std::shared_ptr<Endpoint> open_tcp_endpoint(Address& address, bool dials_from_there);
/// What such an endpoint dials.
std::string tcp_address(const Address& address);

/// Its addresses are the names of abstract Unix sockets. If it cannot listen, nobody reaches it.
std::shared_ptr<Endpoint> open_local_endpoint(const std::string& name);
std::shared_ptr<Endpoint> local_endpoint_at(Descriptor listener);

}  // namespace shoal::comm
