#include "survive/keeper/protocol.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "comm/codec.hpp"
#include "comm/os/procfs.hpp"
#include "comm/os/socket.hpp"

namespace shoal::survival {
namespace {

/// A message, and how many files were sent with it.
using Packet = std::pair<protocol::Message, std::size_t>;

std::string socket_name(const std::string& name) { return "shoal-keeper/" + std::to_string(geteuid()) + "/" + name; }

Descriptor made_blocking(Descriptor socket) {
  if (socket) fcntl(socket.get(), F_SETFL, 0);
  return socket;
}

}  // namespace

void Loss::add(const Loss& more) {
  what += (what.empty() || more.what.empty() ? "" : ", ") + more.what;
  since = std::min(since, more.since);
}

Descriptor protocol::listen_on(const std::string& name) {
  Descriptor listener = comm::listen_local(socket_name(name), SOCK_SEQPACKET);
  if (!listener && errno != EADDRINUSE) comm::throw_errno("listening as the keeper");
  return listener;
}

Descriptor protocol::dial(const std::string& name) {
  return made_blocking(comm::dial_local(socket_name(name), SOCK_SEQPACKET));
}

Descriptor protocol::accept_on(const Descriptor& listener) { return made_blocking(comm::accept_from(listener)); }

bool protocol::send(const Descriptor& socket, const Message& message, std::span<const int> files) {
  std::string bytes = comm::codec::encode(Packet(message, files.size()));
  const iovec whole{bytes.data(), bytes.size()};
  for (;;) {
    if (const auto sent = comm::send_some(socket, std::span(&whole, 1), files); sent != 0) return sent.has_value();
  }
}

std::optional<protocol::Message> protocol::receive(const Descriptor& socket, std::vector<Descriptor>* files) {
  const ssize_t length = TEMP_FAILURE_RETRY(recv(socket.get(), nullptr, 0, MSG_PEEK | MSG_TRUNC));
  if (length <= 0) return std::nullopt;
  std::string bytes(static_cast<std::size_t>(length), '\0');
  std::vector<Descriptor> attached;
  if (!comm::receive_some(socket, bytes.data(), bytes.size(), attached, comm::kMostAttachments)) return std::nullopt;
  std::optional<Packet> packet = comm::codec::decode<Packet>(bytes);
  if (!packet) throw std::invalid_argument("a message between a keeper and its job is malformed");
  if (attached.size() < packet->second) {
    throw std::system_error(EMFILE, std::generic_category(), "receiving protected memory; see ulimit -n");
  }
  if (files != nullptr) *files = std::move(attached);
  return std::move(packet->first);
}

std::int64_t monotonic_now() { return std::chrono::nanoseconds(comm::Clock::now().time_since_epoch()).count(); }

std::string unique_name_of(pid_t process) {
  const std::optional<comm::ProcessStatus> status = comm::status_of(process);
  return status && !status->is_zombie ? std::to_string(process) + "." + std::to_string(status->start_time) : "";
}

std::string launcher_address(pid_t supervisor) { return "run/" + unique_name_of(supervisor); }

}  // namespace shoal::survival
