#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "comm/net/hello.hpp"
#include "comm/net/messages.hpp"
#include "comm/transport/connection.hpp"
#include "comm/transport/helpers/helpers.hpp"
#include "comm/transport/rings/rings.hpp"
#include "comm/transport/sockets/endpoints.hpp"

namespace shoal::comm {

/// This rank's own. If its credentials have a key, all but the local one encrypt.
struct Endpoints {
  std::shared_ptr<Endpoint> local;
  std::vector<std::shared_ptr<Endpoint>> tcp;  ///< One for each link. All but data takes the first.
  std::shared_ptr<Endpoint> libfabric;         ///< If there is one, it carries the data between hosts.
  std::vector<std::string> links;              ///< The names of the devices that carry that data.
  std::shared_ptr<Helpers> helpers;            ///< For encrypted flows, if this rank has cores to spare.
};

/// Who is in the job and how to reach them. It does not change after start-up.
struct Roster {
  int rank = 0;
  std::uint64_t job = 0;
  Credentials credentials;
  std::vector<Card> cards;
  Endpoints endpoints;
  std::optional<Fault> flaw;  ///< Why no call may be made.

  int size() const { return static_cast<int>(cards.size()); }
  bool shares_host_with(int peer) const { return cards[peer].leader == cards[rank].leader; }
  bool is_one_host() const { return std::ranges::count(cards, cards.front().leader, &Card::leader) == size(); }
  /// For data.
  bool uses_tcp_with(int peer) const { return !shares_host_with(peer) && !endpoints.libfabric; }
  int links_to(int peer) const {
    const std::size_t more = std::min(cards[rank].more_addresses.size(), cards[peer].more_addresses.size());
    return uses_tcp_with(peer) ? static_cast<int>(more) + 1 : 1;
  }

  std::string local_name_of(int peer) const { return "shoal-" + std::to_string(job) + "-" + std::to_string(peer); }

  /// Each behaves as Endpoint::dial. The caller must send hello() first.
  std::unique_ptr<Connection> dial(int peer) const {
    return shares_host_with(peer) ? endpoints.local->dial(local_name_of(peer))
                                  : endpoints.tcp.front()->dial(tcp_address(cards[peer].address));
  }
  std::unique_ptr<Connection> dial_data(int peer, int link) const {
    if (link > 0) return endpoints.tcp[link]->dial(tcp_address(cards[peer].more_addresses[link - 1]));
    if (shares_host_with(peer)) return dial_rings(dial(peer), sizeof(Hello), kRingBytes);
    return endpoints.libfabric ? endpoints.libfabric->dial(cards[peer].libfabric.address) : dial(peer);
  }

  std::string hello(int peer, Purpose purpose, std::uint64_t context = 0, std::uint64_t key = 0) const {
    return Hello{.from = rank, .to = peer, .purpose = purpose, .context = context, .key = key}.opening(
        credentials.secret);
  }
};

}  // namespace shoal::comm
