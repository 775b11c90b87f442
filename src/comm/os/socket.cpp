#include "comm/os/socket.hpp"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netdb.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <vector>

namespace shoal::comm {
namespace {

struct SocketName {
  sockaddr_storage storage{};
  socklen_t length = sizeof storage;
  int type = SOCK_STREAM;

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
};

SocketName name_of(const Address& address) {
  SocketName name;
  if (address.v6) {
    sockaddr_in6 v6{.sin6_family = AF_INET6, .sin6_port = htons(address.port)};
    std::memcpy(&v6.sin6_addr, address.ip.data(), sizeof v6.sin6_addr);
    std::memcpy(&name.storage, &v6, name.length = sizeof v6);
  } else {
    sockaddr_in v4{.sin_family = AF_INET, .sin_port = htons(address.port)};
    std::memcpy(&v4.sin_addr, address.ip.data(), sizeof v4.sin_addr);
    std::memcpy(&name.storage, &v4, name.length = sizeof v4);
  }
  return name;
}

SocketName name_of(const std::string& abstract_name, int type) {
  sockaddr_un local{.sun_family = AF_UNIX};
  const std::size_t length = abstract_name.copy(local.sun_path + 1, sizeof local.sun_path - 1);
  SocketName name{.type = type};
  std::memcpy(&name.storage, &local, name.length = offsetof(sockaddr_un, sun_path) + 1 + length);
  return name;
}

Address address_of(const sockaddr* name) {
  Address address{.v6 = name->sa_family == AF_INET6};
  if (address.v6) {
    sockaddr_in6 v6{};
    std::memcpy(&v6, name, sizeof v6);
    std::memcpy(address.ip.data(), &v6.sin6_addr, sizeof v6.sin6_addr);
    address.port = ntohs(v6.sin6_port);
  } else {
    sockaddr_in v4{};
    std::memcpy(&v4, name, sizeof v4);
    std::memcpy(address.ip.data(), &v4.sin_addr, sizeof v4.sin_addr);
    address.port = ntohs(v4.sin_port);
  }
  return address;
}

Address bound_address(const Descriptor& socket) {
  SocketName name;
  if (getsockname(socket.get(), name.get(), &name.length) != 0) throw_errno("reading a socket's address");
  return address_of(name.get());
}

// A call lasts as long as its slowest connection. BBR paces each at its past rate, which bursts leave too low, and all
// but stops it for 200 ms every 10 s. An unprivileged process may be allowed only Reno in its place.
void avoid_bbr(const Descriptor& socket) {
  std::array<char, 17> name{};
  socklen_t length = name.size() - 1;
  getsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, name.data(), &length);
  if (!std::string_view(name.data()).starts_with("bbr")) return;
  for (const std::string_view other : {"cubic", "reno"}) {
    if (setsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, other.data(), other.size()) == 0) return;
  }
}

Descriptor open_socket(int family, int type) {
  Descriptor made = Descriptor::from([&] { return socket(family, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  if (made && family != AF_UNIX && type == SOCK_STREAM) avoid_bbr(made);
  return made;
}

ucred credentials_of_peer(const Descriptor& socket) {
  ucred peer{.pid = 0, .uid = static_cast<uid_t>(-1)};
  socklen_t length = sizeof peer;
  getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length);
  return peer;
}

/// Returns false for a local peer that belongs to another user.
bool prepare_connection(const Descriptor& socket, int family) {
  if (family != AF_UNIX) {
    const int on = 1;
    setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    return true;
  }
  if (credentials_of_peer(socket).uid == geteuid()) return true;
  errno = EACCES;
  return false;
}

Descriptor listen_on(SocketName name, int reuses_port = 0) {
  Descriptor socket = open_socket(name.storage.ss_family, name.type);
  if (socket && reuses_port != 0) setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &reuses_port, sizeof reuses_port);
  const int off = 0;
  if (socket && name.storage.ss_family == AF_INET6)
    setsockopt(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
  if (!socket || bind(socket.get(), name.get(), name.length) != 0 || listen(socket.get(), SOMAXCONN) != 0) return {};
  return socket;
}

Descriptor dial_name(SocketName name, std::optional<SocketName> source = std::nullopt) {
  Descriptor socket = open_socket(name.storage.ss_family, name.type);
  if (!socket) throw_errno("opening a socket");
  if (source && source->storage.ss_family == name.storage.ss_family) {
    const int on = 1;
    setsockopt(socket.get(), IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, &on, sizeof on);
    if (bind(socket.get(), source->get(), source->length) != 0) throw_errno("choosing a connection's source");
  }
  if (connect(socket.get(), name.get(), name.length) != 0 && errno != EINPROGRESS) {
    if (errno == EADDRNOTAVAIL || errno == ENOBUFS || errno == ENOMEM) throw_errno("connecting to a peer");
    return {};
  }
  return prepare_connection(socket, name.storage.ss_family) ? std::move(socket) : Descriptor();
}

/// Such an address means nothing without the number of an interface, which differs from machine to machine.
bool needs_scope(const Address& address) {
  return address.v6 && address.ip[0] == 0xfe && (address.ip[1] & 0xc0) == 0x80;
}

/// Each interface with each of its addresses that other machines could use.
std::vector<std::pair<std::string, Address>> list_interfaces() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) throw_errno("listing network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, freeifaddrs);
  std::vector<std::pair<std::string, Address>> interfaces;
  for (const ifaddrs* entry = list; entry; entry = entry->ifa_next) {
    if (!entry->ifa_addr || (entry->ifa_addr->sa_family != AF_INET && entry->ifa_addr->sa_family != AF_INET6)) continue;
    const Address address = address_of(entry->ifa_addr);
    if (!needs_scope(address)) interfaces.emplace_back(entry->ifa_name, address);
  }
  return interfaces;
}

Address interface_address(const std::string& interface) {
  std::optional<Address> found;
  std::string usable;
  for (const auto& [name, address] : list_interfaces()) {
    usable += " " + name;
    if (name == interface && (!found || (found->v6 && !address.v6))) found = address;
  }
  if (found) return *found;
  throw std::invalid_argument("network interface '" + interface + "' (SHOAL_SOCKET_IFNAME) has no address on " +
                              machine_name() + "; these have one:" + usable);
}

Address address_towards(const std::string& host) {
  std::vector<Address> candidates = resolve(host);
  // nss-myhostname gives a machine's own name all of its addresses, and it may have none but link-local ones.
  if (candidates.empty()) return {.ip = {127, 0, 0, 1}};
  std::stable_partition(candidates.begin(), candidates.end(),
                        [](const Address& each) { return each.v6 || each.ip[0] != 169 || each.ip[1] != 254; });
  for (Address& candidate : candidates) {
    // Connecting a datagram socket only looks up the route.
    candidate.port = 9;
    SocketName name = name_of(candidate);
    const Descriptor socket = open_socket(name.storage.ss_family, SOCK_DGRAM);
    if (!socket || connect(socket.get(), name.get(), name.length) != 0) continue;
    if (const Address own = bound_address(socket); !needs_scope(own)) return own;
    errno = EADDRNOTAVAIL;
  }
  throw_errno("finding a route to the store's host '" + host + "'");
}

std::optional<std::size_t> transferred(ssize_t result) {
  if (result > 0) return result;
  if (result < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  return std::nullopt;
}

struct alignas(cmsghdr) AttachmentSpace : std::array<char, CMSG_SPACE(kMostAttachments * sizeof(int))> {};

}  // namespace

bool Address::is_loopback() const {
  return v6 ? ip == std::array<std::uint8_t, 16>{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1} : ip[0] == 127;
}

std::string Address::ip_text() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(v6 ? AF_INET6 : AF_INET, ip.data(), text.data(), text.size());
  return text.data();
}

Address local_address(const std::string& interface, const std::string& remote_host) {
  if (!interface.empty()) return interface_address(interface);
  return remote_host.empty() ? Address{.ip = {127, 0, 0, 1}} : address_towards(remote_host);
}

std::vector<Address> resolve(std::string host) {
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const addrinfo hints{.ai_family = AF_UNSPEC, .ai_socktype = SOCK_DGRAM};
  addrinfo* list = nullptr;
  const int failure = getaddrinfo(host.c_str(), nullptr, &hints, &list);
  if (failure != 0)
    throw std::runtime_error("cannot resolve the store's host '" + host + "': " + gai_strerror(failure));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(list, freeaddrinfo);
  std::vector<Address> addresses;
  for (const addrinfo* entry = list; entry; entry = entry->ai_next) {
    if (const Address address = address_of(entry->ai_addr); !needs_scope(address)) addresses.push_back(address);
  }
  return addresses;
}

std::string interface_with(const Address& address) {
  for (const auto& [name, own] : list_interfaces()) {
    if (own.same_ip(address) || (own.is_loopback() && address.is_loopback())) return name;
  }
  return {};
}

Descriptor listen_tcp(Address& address) {
  address.port = 0;
  Descriptor socket = listen_on(name_of(address));
  if (!socket) throw_errno("listening on " + address.to_string());
  // A connection is accepted only once it has spoken, so a rank's is never among the idle ones that get dropped.
  const int seconds = 60;
  setsockopt(socket.get(), IPPROTO_TCP, TCP_DEFER_ACCEPT, &seconds, sizeof seconds);
  address = bound_address(socket);
  return socket;
}

Descriptor listen_at(const Address& address) {
  Descriptor socket = listen_on(name_of(address), 1);
  const int seconds = 8 * 3600;
  if (socket) setsockopt(socket.get(), IPPROTO_TCP, TCP_DEFER_ACCEPT, &seconds, sizeof seconds);
  return socket;
}

Descriptor reserve_port(Address& address) {
  SocketName name = name_of(address);
  Descriptor socket = open_socket(name.storage.ss_family, name.type);
  // Set after bind(), which could otherwise pick a port that another process holds in the same way.
  const int on = 1;
  if (!socket || bind(socket.get(), name.get(), name.length) != 0 ||
      setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0)
    throw_errno("finding a free port at " + address.ip_text());
  address = bound_address(socket);
  return socket;
}

Descriptor listen_local(const std::string& name, int type) { return listen_on(name_of(name, type)); }

Descriptor dial_tcp(const Address& address, std::optional<Address> source) {
  if (!source) return dial_name(name_of(address));
  source->port = 0;
  return dial_name(name_of(address), name_of(*source));
}

Descriptor dial_local(const std::string& name, int type) { return dial_name(name_of(name, type)); }

Descriptor accept_from(const Descriptor& listener) {
  SocketName name;
  Descriptor socket =
      Descriptor::from([&] { return accept4(listener.get(), name.get(), &name.length, SOCK_NONBLOCK | SOCK_CLOEXEC); });
  return socket && prepare_connection(socket, name.storage.ss_family) ? std::move(socket) : Descriptor();
}

pid_t peer_process(const Descriptor& socket) { return credentials_of_peer(socket).pid; }

std::optional<std::size_t> send_some(const Descriptor& socket, std::span<const iovec> pieces,
                                     std::span<const int> attachments) {
  msghdr message{.msg_iov = const_cast<iovec*>(pieces.data()), .msg_iovlen = pieces.size()};
  std::optional<AttachmentSpace> space;
  if (const std::size_t bytes = attachments.size_bytes(); bytes > 0) {
    if (attachments.size() > kMostAttachments) throw std::length_error("a message has too many descriptors");
    message.msg_control = space.emplace().data();
    message.msg_controllen = CMSG_SPACE(bytes);
    const cmsghdr header{.cmsg_len = CMSG_LEN(bytes), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    std::memcpy(space->data(), &header, sizeof header);
    std::memcpy(space->data() + CMSG_LEN(0), attachments.data(), bytes);
  }
  return transferred(sendmsg(socket.get(), &message, MSG_NOSIGNAL));
}

std::optional<std::size_t> send_some(const Descriptor& socket, const void* data, std::size_t bytes,
                                     const Descriptor* attachment) {
  const iovec piece{const_cast<void*>(data), bytes};
  const int fd = attachment ? attachment->get() : -1;
  return send_some(socket, std::span(&piece, 1), std::span(&fd, attachment ? 1 : 0));
}

std::optional<std::size_t> receive_some(const Descriptor& socket, std::span<const iovec> pieces) {
  msghdr message{.msg_iov = const_cast<iovec*>(pieces.data()), .msg_iovlen = pieces.size()};
  return transferred(recvmsg(socket.get(), &message, 0));
}

std::optional<std::size_t> receive_some(const Descriptor& socket, void* data, std::size_t bytes) {
  return transferred(recv(socket.get(), data, bytes, 0));
}

std::optional<std::size_t> receive_some(const Descriptor& socket, void* data, std::size_t bytes,
                                        std::vector<Descriptor>& attachments, std::size_t most) {
  std::optional<std::size_t> result;
  attachments = Descriptor::from_each([&] {
    iovec piece{data, bytes};
    AttachmentSpace space{};
    msghdr message{.msg_iov = &piece, .msg_iovlen = 1, .msg_control = space.data()};
    message.msg_controllen = CMSG_LEN(std::min(most, kMostAttachments) * sizeof(int));
    result = transferred(recvmsg(socket.get(), &message, MSG_CMSG_CLOEXEC | MSG_DONTWAIT));
    const cmsghdr* header = result.value_or(0) > 0 ? CMSG_FIRSTHDR(&message) : nullptr;
    if (!header || header->cmsg_type != SCM_RIGHTS) return std::vector<int>();
    std::vector<int> numbers((header->cmsg_len - CMSG_LEN(0)) / sizeof(int));
    std::copy_n(reinterpret_cast<const int*>(CMSG_DATA(header)), numbers.size(), numbers.begin());
    return numbers;
  });
  return result;
}

std::optional<std::size_t> receive_some(const Descriptor& socket, void* data, std::size_t bytes,
                                        Descriptor& attachment) {
  std::vector<Descriptor> received;
  const std::optional<std::size_t> result = receive_some(socket, data, bytes, received, 1);
  if (!received.empty()) attachment = std::move(received.front());
  return result;
}

std::optional<int> outcome_of_dial(const Descriptor& socket) {
  pollfd polled{socket.get(), POLLOUT, 0};
  if (poll(&polled, 1, 0) <= 0) return std::nullopt;
  int error = 0;
  socklen_t length = sizeof error;
  getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &length);
  return error;
}

bool is_connected(const Descriptor& socket) {
  SocketName name;
  return getpeername(socket.get(), name.get(), &name.length) == 0;
}

void leave_no_trace(const Descriptor& socket) {
  const linger none{.l_onoff = 1, .l_linger = 0};
  setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &none, sizeof none);
}

std::size_t unacknowledged_bytes(const Descriptor& socket) {
  int bytes = 0;
  return ioctl(socket.get(), SIOCOUTQ, &bytes) == 0 ? bytes : 0;
}

std::size_t unsent_bytes(const Descriptor& socket) {
  int bytes = 0;
  return ioctl(socket.get(), SIOCOUTQNSD, &bytes) == 0 ? bytes : 0;
}

// Raising the low-water mark grows the buffer to fit it. SO_RCVBUF would fix the size, under a lower limit.
void make_room_to_receive(const Descriptor& socket, int bytes) {
  for (const int mark : {bytes, 1}) setsockopt(socket.get(), SOL_SOCKET, SO_RCVLOWAT, &mark, sizeof mark);
}

Milliseconds unacknowledged_for(const Descriptor& socket) {
  tcp_info info{};
  socklen_t length = sizeof info;
  if (getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &length) != 0) return {};
  constexpr std::uint8_t kEstablished = 1;
  const bool knows_window = length >= offsetof(tcp_info, tcpi_snd_wnd) + sizeof info.tcpi_snd_wnd;
  if (info.tcpi_state == kEstablished && knows_window && info.tcpi_snd_wnd == 0) return {};
  return Milliseconds(info.tcpi_last_ack_recv);
}

}  // namespace shoal::comm
