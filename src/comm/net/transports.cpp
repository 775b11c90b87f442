#include "comm/net/transports.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "comm/net/wording.hpp"
#include "comm/transport/libfabric/endpoint.hpp"
#include "comm/transport/tls/encryption.hpp"

namespace shoal::comm {

Transports::Transports(const Settings& settings) : settings_(settings), card_{.machine = machine_name()} {
  for (const std::string& interface : settings.interfaces.empty() ? std::vector<std::string>(1) : settings.interfaces) {
    Address& address = endpoints_.tcp.empty() ? card_.address : card_.more_addresses.emplace_back();
    address = local_address(interface, settings.store_host);
    endpoints_.tcp.push_back(open_tcp_endpoint(address, settings.interfaces.size() > 1));
    endpoints_.links.push_back(interface.empty() ? interface_with(address) : interface);
  }
  card_.libfabric.forced = settings.transport == Transport::Libfabric;
  if (card_.libfabric.forced || (settings.transport == Transport::Auto && has_rdma_hardware())) open_libfabric();
  if (!settings.key) return;
  for (std::shared_ptr<Endpoint>& tcp : endpoints_.tcp) tcp = encrypt(tcp, *settings.key);
  if (endpoints_.libfabric) endpoints_.libfabric = encrypt(endpoints_.libfabric, *settings.key);
}

void Transports::open_libfabric() {
  LibfabricCard& card = card_.libfabric;
  try {
    std::unique_ptr<Device> device = open_device({.near = card_.address, .needs_rdma = !card.forced});
    std::string provider = device->provider();
    device_ = device->name();
    endpoints_.libfabric = open_libfabric_endpoint(std::move(device), settings_.rank, card.address);
    card.provider = std::move(provider);
    untried_ = endpoints_.libfabric;
  } catch (const std::runtime_error& error) {
    card.obstacle = error.what();
    if (!card.forced) return;
    throw std::runtime_error(rank_text(settings_.names[settings_.rank]) +
                             " cannot use libfabric (SHOAL_TRANSPORT) on " + card_.machine + ": " + card.obstacle);
  }
}

bool Transports::try_libfabric(const Invitation& invitation, Milliseconds limit) {
  if (!untried_ || invitation.libfabric.empty()) return true;
  if (!trial_) {
    trial_ = untried_->dial(trial_address(invitation.libfabric));
    trial_start_ = Clock::now();
  }
  const bool failed = !trial_ || !trial_->flush();
  const bool arrived = !failed && trial_->held() == 0;
  if (!failed && !arrived && Clock::now() - trial_start_ < limit) return false;
  if (!arrived) {
    card_.libfabric.obstacle =
        "nothing that it sends arrives at the first rank, with " + card_.libfabric.provider + " on " + device_;
    card_.libfabric.provider.clear();
  }
  trial_ = nullptr;
  untried_ = nullptr;
  return true;
}

void Transports::append_to(std::vector<pollfd>& descriptors) const {
  if (trial_) descriptors.push_back(trial_->to_poll(false, false));
}

std::string Transports::conflict_with(const Card& other) const {
  const LibfabricCard& ours = card_.libfabric;
  const LibfabricCard& theirs = other.libfabric;
  if (theirs.forced != ours.forced) {
    return std::string(theirs.forced ? "joined with libfabric as its transport, but the group has not"
                                     : "joined without libfabric as its transport, but the group has") +
           " chosen that\nGive all ranks the same SHOAL_TRANSPORT.";
  }
  if (!ours.forced || theirs.provider == ours.provider) return {};
  if (!theirs.obstacle.empty())
    return "cannot use libfabric: " + theirs.obstacle +
           "\nCheck that all ranks have the same FI_PROVIDER, and one network.";
  return "joined with libfabric's provider '" + theirs.provider + "', but the group has '" + ours.provider +
         "'\nGive all ranks the same FI_PROVIDER.";
}

std::string Transports::choose(Roster& roster) const {
  LibfabricChoice choice = choose_libfabric(roster.cards, settings_.names);
  if (choice.used) {
    roster.endpoints.links = {device_};
  } else {
    roster.endpoints.libfabric = nullptr;
  }
  return std::move(choice.warning);
}

LibfabricChoice choose_libfabric(const std::vector<Card>& cards, const std::vector<int>& names) {
  const auto has_hardware = [](const Card& card) {
    return !card.libfabric.provider.empty() || !card.libfabric.obstacle.empty();
  };
  const bool one_host = std::ranges::count(cards, cards.front().anchor, &Card::anchor) == std::ssize(cards);
  if (one_host || std::ranges::none_of(cards, has_hardware)) return {};
  const std::string& provider = cards.front().libfabric.provider;
  for (std::size_t rank = 0; rank < cards.size(); ++rank) {
    const LibfabricCard& card = cards[rank].libfabric;
    if (!card.provider.empty() && card.provider == provider) continue;
    const std::string reason = !card.provider.empty() ? "has libfabric's provider '" + card.provider + "' where " +
                                                            rank_text(names[0]) + " has '" + provider + "'"
                               : !card.obstacle.empty() ? "cannot use its RDMA hardware (" + card.obstacle + ")"
                                                        : "has no RDMA hardware, or has chosen TCP";
    return {false,
            rank_text(names[rank]) + " on " + cards[rank].machine + " " + reason +
                ", so all hosts talk over TCP, which is slower. Set SHOAL_TRANSPORT=tcp to choose that outright."};
  }
  return {true};
}

}  // namespace shoal::comm
