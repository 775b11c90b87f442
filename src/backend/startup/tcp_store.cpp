#include "backend/startup/tcp_store.hpp"

#include <fcntl.h>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <algorithm>
#include <array>
#include <cerrno>
#include <optional>
#include <string>
#include <vector>

#include "comm/os/socket.hpp"
#include "comm/settings.hpp"
#include "comm/transport/tls/openssl.hpp"

namespace shoal::backend {
namespace {

bool is_set(const char* variable) { return !comm::environment_value(variable).empty(); }

/// Nothing if other ranks may know this machine by another address than it finds for the store's host.
std::optional<comm::Address> narrowest_address(const Launch& launch, const comm::Settings& settings) {
  const std::vector<comm::Address> addresses = comm::resolve(launch.store_host);
  if (addresses.empty()) return std::nullopt;
  if (!std::ranges::all_of(addresses, &comm::Address::is_loopback))
    return addresses.size() == 1 ? std::optional(addresses.front()) : std::nullopt;
  // Without an interface, rank 0 itself then listens on loopback, and no other machine could join.
  const auto is_loopback = [](const std::string& interface) {
    return comm::local_address(interface, "").is_loopback();
  };
  return std::ranges::all_of(settings.interfaces, is_loopback) ? std::optional(addresses.front()) : std::nullopt;
}

/// Empty if the port is taken. LibTorch then shares the server that this process has there, or reports the port.
comm::Descriptor listen_for_store(const Launch& launch, const comm::Settings& settings) {
  // The first fails for an address that only leads here, as through NAT. The others are all of this machine's.
  for (std::optional<comm::Address> address :
       {narrowest_address(launch, settings), std::optional(comm::Address{.v6 = true}),
        std::optional(comm::Address{})}) {
    if (!address) continue;
    address->port = launch.store_port;
    if (comm::Descriptor listener = comm::listen_at(*address); listener || errno == EADDRINUSE) return listener;
  }
  return {};
}

std::string remedy_for(const std::string& cause) {
  const auto mentions = [&](const char* words) { return cause.find(words) != std::string::npos; };
  // "protocol version" is not among them: that is what a store with no key answers.
  constexpr std::array kOfPolicies = {"no ciphers", "no protocols", "no suitable", "insufficient security",
                                      "alert handshake failure"};
  if (std::ranges::any_of(kOfPolicies, mentions)) {
    return "OpenSSL's policy on this machine and on rank 0's (OPENSSL_CONF, or the system's crypto policy) must allow "
           "the store's TLS 1.3 with AES-128-GCM, and one key exchange in common.";
  }
  return "All ranks must have the same key in SHOAL_KEY_FILE, or none may.";
}

/// Returns whether it has. A program that has set up LibTorch's TLS itself keeps that.
template <class StoreOptions>
bool give_key(StoreOptions& options, const comm::Key& key) {
  if constexpr (requires { options.tlsPsk; }) {
    if (std::ranges::none_of(
            std::array{"TORCH_TCPSTORE_TLS_CERT", "TORCH_TCPSTORE_TLS_PSK", "TORCH_TCPSTORE_TLS_PSK_FILE"}, is_set)) {
      options.tlsPsk = comm::openssl::to_hex(key);
      return true;
    }
  }
  return false;
}

}  // namespace

std::string host_to_listen_towards(const std::string& host, std::uint16_t port) {
  const bool is_launchers =
      host == comm::environment_value("MASTER_ADDR") && std::to_string(port) == comm::environment_value("MASTER_PORT");
  const bool is_one_machine =
      is_set("WORLD_SIZE") && comm::environment_value("LOCAL_WORLD_SIZE") == comm::environment_value("WORLD_SIZE");
  return is_launchers && is_one_machine ? "127.0.0.1" : host;
}

c10::intrusive_ptr<c10d::Store> open_tcp_store(const Launch& launch, const comm::Options& options) {
  comm::Options unnamed = options;
  unnamed.names.clear();
  const comm::Settings settings(launch.rank, launch.size, unnamed);
  c10d::TCPStoreOptions store;
  store.port = launch.store_port;
  store.isServer = launch.rank == 0 && !launch.launcher_serves_store;
  store.waitWorkers = false;
  store.multiTenant = true;
  store.timeout = options.group.timeout;
  const bool has_key = settings.key && !launch.launcher_serves_store && give_key(store, *settings.key);
  if (store.isServer) {
    // LibTorch's server keeps every connection that has spoken, a stranger's too.
    constexpr std::size_t kRoomForStrangers = 16384;
    comm::make_room_for_descriptors(launch.size + kRoomForStrangers);
    if (const comm::Descriptor listener = listen_for_store(launch, settings))
      store.masterListenFd = fcntl(listener.get(), F_DUPFD_CLOEXEC, 0);
  }
  try {
    return c10::make_intrusive<c10d::TCPStore>(launch.store_host, store);
  } catch (const c10::Error& error) {
    const std::string cause = error.what_without_backtrace();
    if (launch.launcher_serves_store || cause.find("TLS") == std::string::npos) throw;
    TORCH_CHECK_WITH(DistBackendError, false, "rank ", launch.rank,
                     has_key ? ", which has a key," : ", which has no key,", " cannot use the job's store\n", cause,
                     "\n", remedy_for(cause));
  }
}

}  // namespace shoal::backend
