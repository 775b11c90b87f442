#include "comm/net/startup/transports.hpp"

#include <stdexcept>
#include <utility>

#include "comm/net/cores.hpp"
#include "comm/net/wording.hpp"
#include "comm/transport/libfabric/endpoint.hpp"
#include "comm/transport/tls/encryption.hpp"

namespace shoal::comm {

Transports::Transports(const Settings& settings)
    : settings_(settings), card_{.machine = machine_name(), .cores = own_cores(settings)} {
  for (const std::string& interface : settings.interfaces.empty() ? std::vector<std::string>(1) : settings.interfaces) {
    Address& address = endpoints_.tcp.empty() ? card_.address : card_.more_addresses.emplace_back();
    address = local_address(interface, settings.store_host);
    endpoints_.tcp.push_back(open_tcp_endpoint(address, settings.interfaces.size() > 1));
    endpoints_.links.push_back(interface.empty() ? interface_with(address) : interface);
  }
  if (settings.transport == Transport::Libfabric) open_libfabric();
}

void Transports::open_libfabric() {
  try {
    std::unique_ptr<Device> device = open_device(card_.address);
    card_.libfabric.provider = device->provider();
    endpoints_.links = {device->name()};
    endpoints_.libfabric =
        open_libfabric_endpoint(std::move(device), settings_.rank, settings_.peer_timeout, card_.libfabric.address);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(rank_text(settings_.names[settings_.rank]) +
                             " cannot use libfabric (SHOAL_TRANSPORT) on " + card_.machine + ": " + error.what());
  }
}

std::unique_ptr<Connection> Transports::dial(const Address& address) const {
  return endpoints_.tcp.front()->dial(tcp_address(address));
}

bool Transports::try_libfabric(const Invitation& invitation, Milliseconds limit) {
  if (tried_ || !endpoints_.libfabric || invitation.libfabric.empty()) return true;
  if (!trial_) {
    trial_ = endpoints_.libfabric->dial(trial_address(invitation.libfabric));
    trial_start_ = Clock::now();
  }
  const bool failed = !trial_ || !trial_->flush();
  const bool arrived = !failed && trial_->held() == 0;
  if (!failed && !arrived && Clock::now() - trial_start_ < limit) return false;
  if (!arrived) {
    const std::string cause = trial_ ? trial_->failure() : "";
    card_.libfabric.obstacle = "nothing that it sends arrives at the first rank, with " + card_.libfabric.provider +
                               " on " + endpoints_.links.front() + (cause.empty() ? "" : ": " + cause);
  }
  trial_ = nullptr;
  tried_ = true;
  return true;
}

void Transports::append_to(std::vector<pollfd>& descriptors) const {
  if (trial_) descriptors.push_back(trial_->to_poll(false, false));
}

std::string Transports::conflict_with(const Card& other) const {
  const LibfabricCard& ours = card_.libfabric;
  const LibfabricCard& theirs = other.libfabric;
  if (theirs.provider.empty() != ours.provider.empty()) {
    return std::string(ours.provider.empty() ? "joined with libfabric as its transport, but the group has not"
                                             : "joined without libfabric as its transport, but the group has") +
           " chosen that\nGive all ranks the same SHOAL_TRANSPORT.";
  }
  if (!theirs.obstacle.empty())
    return "cannot use libfabric: " + theirs.obstacle +
           "\nCheck that all ranks have the same FI_PROVIDER, and one network.";
  if (theirs.provider == ours.provider) return {};
  return "joined with libfabric's provider '" + theirs.provider + "', but the group has '" + ours.provider +
         "'\nGive all ranks the same FI_PROVIDER.";
}

void Transports::equip(Roster& roster) const {
  Endpoints& endpoints = roster.endpoints;
  endpoints.links = endpoints_.links;
  if (roster.is_one_host()) return;
  const std::optional<Key>& key = roster.credentials.key;
  const auto secured = [&](const std::shared_ptr<Endpoint>& plain) {
    return key && plain ? encrypt(plain, *key) : plain;
  };
  for (const std::shared_ptr<Endpoint>& tcp : endpoints_.tcp) endpoints.tcp.push_back(secured(tcp));
  endpoints.libfabric = secured(endpoints_.libfabric);
  if (const int threads = helpers_of(roster, roster.rank); threads > 0)
    endpoints.helpers = std::make_shared<Helpers>(threads);
}

}  // namespace shoal::comm
