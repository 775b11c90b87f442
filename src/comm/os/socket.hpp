#pragma once

#include <sys/socket.h>
#include <sys/uio.h>

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "comm/os/clock.hpp"
#include "comm/os/process.hpp"

/// Non-blocking sockets: TCP between hosts, and abstract Unix sockets inside one.
namespace shoal::comm {

struct Address {
  bool v6 = false;
  std::array<std::uint8_t, 16> ip{};
  std::uint16_t port = 0;
  auto fields() { return std::tie(v6, ip, port); }

  bool same_ip(const Address& other) const { return v6 == other.v6 && ip == other.ip; }
  bool is_loopback() const;
  std::string ip_text() const;
  std::string to_string() const { return (v6 ? "[" + ip_text() + "]" : ip_text()) + ":" + std::to_string(port); }
};

/// The address of `interface` if one is named, else the one from which this machine reaches `remote_host`, else
/// loopback. It sends nothing.
Address local_address(const std::string& interface, const std::string& remote_host);

/// The addresses that a name or a number stands for, less those that are valid only on one link. Throws
/// std::runtime_error if it cannot be resolved.
std::vector<Address> resolve(std::string host);

/// The name of the interface that has the address, or nothing.
std::string interface_with(const Address& address);

/// Listens on a free port, which it writes to `address`.
Descriptor listen_tcp(Address& address);
/// For a server of another library, whose clients speak first: it does not see a connection before that. Empty, with
/// errno set, on failure.
Descriptor listen_at(const Address& address);
/// Writes a free port to `address`. While the result lives the kernel gives it to no one else, yet a store can listen.
Descriptor reserve_port(Address& address);
/// Empty, with errno set, on failure. EADDRINUSE means that another process has the name.
Descriptor listen_local(const std::string& name, int type = SOCK_STREAM);

/// Each is empty if the other side cannot be reached, with errno EAGAIN if it is only busy. A TCP connection may
/// instead fail later, in its first transfer. They throw if this machine is short of something.
Descriptor dial_tcp(const Address& address, std::optional<Address> source = std::nullopt);
Descriptor dial_local(const std::string& name, int type = SOCK_STREAM);

/// Empty, with errno set, if no connection waits. Local connections of other users are dropped.
Descriptor accept_from(const Descriptor& listener);
/// The process at the other end of a local connection, or 0.
pid_t peer_process(const Descriptor& socket);

inline constexpr std::size_t kMostAttachments = 128;

/// Each returns the bytes moved, which is 0 if the socket is not ready, or nothing once the connection has ended.
std::optional<std::size_t> send_some(const Descriptor& socket, std::span<const iovec> pieces,
                                     std::span<const int> attachments = {});
std::optional<std::size_t> receive_some(const Descriptor& socket, std::span<const iovec> pieces);
std::optional<std::size_t> send_some(const Descriptor& socket, const void* data, std::size_t bytes,
                                     const Descriptor* attachment = nullptr);
std::optional<std::size_t> receive_some(const Descriptor& socket, void* data, std::size_t bytes);
/// These also take the descriptors that came with the bytes. The kernel closes those beyond the `most`, or the first,
/// and those for which this process has no room.
std::optional<std::size_t> receive_some(const Descriptor& socket, void* data, std::size_t bytes,
                                        std::vector<Descriptor>& attachments, std::size_t most);
std::optional<std::size_t> receive_some(const Descriptor& socket, void* data, std::size_t bytes,
                                        Descriptor& attachment);

/// For a socket that has dialled: 0 if it has connected, the error if it has failed, and nothing if neither yet. An
/// error is given only once.
std::optional<int> outcome_of_dial(const Descriptor& socket);
bool is_connected(const Descriptor& socket);
/// Makes closing a socket reset its connection, which then takes no place in the queue of a listener that is frozen.
void leave_no_trace(const Descriptor& socket);
/// What has been written to a TCP socket, and has not arrived yet.
std::size_t unacknowledged_bytes(const Descriptor& socket);
/// Those of them that have not even left.
std::size_t unsent_bytes(const Descriptor& socket);
/// Lets at least `bytes` arrive before they are read, and leaves the kernel free to allow more.
void make_room_to_receive(const Descriptor& socket, int bytes);

/// How long the other machine's kernel has acknowledged nothing, which it does even for a frozen process. Zero when
/// that cannot be told, as when the process has stopped reading and its buffer is full, or under gVisor.
Milliseconds unacknowledged_for(const Descriptor& socket);

}  // namespace shoal::comm
