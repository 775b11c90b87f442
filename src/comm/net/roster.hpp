#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "comm/net/hello.hpp"
#include "comm/net/messages.hpp"
#include "comm/os/socket.hpp"

namespace shoal::comm {

/// Who is in the job and how to reach them. It does not change after start-up.
struct Roster {
  int rank = 0;
  Invitation invitation;
  std::vector<Card> cards;

  int size() const { return static_cast<int>(cards.size()); }
  bool shares_host_with(int peer) const { return cards[peer].anchor == cards[rank].anchor; }

  std::string local_name_of(int peer) const {
    return "shoal-" + std::to_string(invitation.job) + "-" + std::to_string(peer);
  }

  /// Behaves as dial_tcp. The caller must send hello() first.
  Descriptor dial(int peer) const {
    return shares_host_with(peer) ? dial_local(local_name_of(peer)) : dial_tcp(cards[peer].address);
  }

  std::string hello(int peer, Purpose purpose, std::uint64_t context = 0, std::uint64_t key = 0) const {
    const Hello hello = Hello{.from = rank, .to = peer, .purpose = purpose, .context = context, .key = key}.signed_with(
        invitation.secret);
    return {reinterpret_cast<const char*>(&hello), sizeof hello};
  }
};

}  // namespace shoal::comm
