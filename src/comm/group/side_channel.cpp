#include "comm/group/side_channel.hpp"

#include <arpa/inet.h>

#include <cerrno>
#include <cstdint>
#include <limits>
#include <utility>

#include "comm/net/startup/startup.hpp"
#include "comm/transport/tls/encryption.hpp"

namespace shoal::comm {
namespace {

std::string local_store_name(int port) { return "shoal-store-" + std::to_string(port); }

Descriptor listen_on_this_host(int& port) {
  for (;;) {
    fill_random(&port, sizeof port);
    port &= std::numeric_limits<int>::max();
    if (Descriptor listener = listen_local(local_store_name(port))) return listener;
    if (errno != EADDRINUSE) throw_errno("starting a store");
  }
}

}  // namespace

SideChannel::SideChannel() : SideChannel(Roster{.cards = {{local_address("", "")}}}) {}

SideChannel::SideChannel(Store& store, int rank, int size, const Options& options)
    : SideChannel(meet(store, Settings(rank, size, options), options.group.timeout, [](int /*awaited*/) {}).roster) {}

SideChannel::SideChannel(Roster roster) {
  if (roster.flaw) throw roster.flaw->to_error();
  roster.endpoints = {};
  roster_ = std::make_shared<Roster>(std::move(roster));
}

std::string SideChannel::address() const { return roster_->cards.at(roster_->rank).address.ip_text(); }

SideChannel::Listener::Listener(const SideChannel& channel) {
  const Roster& roster = *channel.roster_;
  acceptor_ = std::make_shared<Acceptor>(roster.credentials.secret, 0, roster.size());
  if (roster.is_one_host()) {
    acceptor_->watch({.local = local_endpoint_at(listen_on_this_host(port_))});
    return;
  }
  Address address = roster.cards.at(roster.rank).address;
  const std::shared_ptr<Endpoint> tcp = open_tcp_endpoint(address, false);
  acceptor_->watch({.tcp = {roster.credentials.key ? encrypt(tcp, *roster.credentials.key) : tcp}});
  port_ = address.port;
}

void SideChannel::Listener::append_to(std::vector<pollfd>& descriptors) const { acceptor_->append_to(descriptors); }

std::vector<std::unique_ptr<Connection>> SideChannel::Listener::accept() {
  std::vector<std::unique_ptr<Connection>> connections;
  for (Arrival& arrival : acceptor_->admit()) {
    if (arrival.hello.purpose == Purpose::Store) connections.push_back(std::move(arrival.connection));
  }
  return connections;
}

Descriptor SideChannel::begin_connecting(const std::string& address, int port) const {
  if (roster_->is_one_host()) return dial_local(local_store_name(port));
  Address parsed{.v6 = address.find(':') != std::string::npos, .port = static_cast<std::uint16_t>(port)};
  if (inet_pton(parsed.v6 ? AF_INET6 : AF_INET, address.c_str(), parsed.ip.data()) != 1) return {};
  return dial_tcp(parsed);
}

BufferedConnection SideChannel::connect(const std::string& address, int port) const {
  const auto& [secret, key] = roster_->credentials;
  std::unique_ptr<Connection> connection = connection_over(begin_connecting(address, port));
  if (connection && key) connection = encrypt(std::move(connection), *key, Side::Dialling);
  BufferedConnection buffered;
  buffered.attach(std::move(connection), Hello{.purpose = Purpose::Store}.opening(secret));
  return buffered;
}

}  // namespace shoal::comm
