#include "comm/net/startup/participant.hpp"

#include <utility>

#include "comm/hash.hpp"
#include "comm/net/wording.hpp"

namespace shoal::comm {
namespace {

/// Ranks that list different members look under different keys, so an outsider can never take a member's place.
std::string invitation_key(const Settings& settings) {
  bool renamed = false;
  for (int rank = 0; rank < settings.size; ++rank) renamed = renamed || settings.names[rank] != rank;
  return "shoal/invitation" + (renamed ? "-" + std::to_string(digest_of_members(settings)) : "");
}

}  // namespace

std::uint64_t digest_of_members(const Settings& settings) {
  Hash hash;
  for (const int name : settings.names) hash.add(name);
  return hash.value();
}

Participant::Participant(const Settings& settings, Milliseconds timeout, const WaitCheck& check, Store& store)
    : settings_(settings),
      store_(store),
      timeout_(timeout),
      check_(check),
      key_(invitation_key(settings)),
      transports_(settings),
      address_(transports_.card().address) {}

Card Participant::card(const HostLeaderSearch& search) const {
  Card card = transports_.card();
  card.leader = search.leader();
  return card;
}

Roster Participant::begin_roster(std::uint64_t job) const {
  Roster roster{.rank = settings_.rank, .job = job};
  // Where this fails the search for a leader fails too, and says so.
  if (settings_.transport != Transport::Tcp)
    roster.endpoints.local = open_local_endpoint(roster.local_name_of(settings_.rank));
  return roster;
}

Joined Participant::finish_roster(Roster roster, const Invitation& invitation, Table table,
                                  const HostLeaderSearch& search) const {
  warn_of_fallback(search);
  roster.cards = std::move(table.cards);
  roster.flaw = std::move(table.flaw);
  roster.credentials.secret = settings_.encrypts ? table.secret : invitation.secret;
  if (settings_.encrypts && !roster.is_one_host()) roster.credentials.key = table.key;
  transports_.equip(roster);
  Acceptor acceptor(roster.credentials.secret, settings_.rank, settings_.size);
  acceptor.watch(roster.endpoints);
  return {std::move(roster), std::move(acceptor)};
}

void Participant::warn_of_fallback(const HostLeaderSearch& search) const {
  if (search.obstacle().empty()) return;
  settings_.warn(rank_text(settings_.names[settings_.rank]) + " cannot share memory (" + search.obstacle() +
                 "), so it uses TCP, which is slower. Set SHOAL_TRANSPORT=tcp to choose that outright.");
}

bool Participant::check_deadline(int first_awaited, const std::function<std::vector<int>()>& awaited) {
  const Instant now = Clock::now();
  const int name = settings_.names[settings_.rank];
  if (settings_.interrupted()) throw interruption(name).to_error();
  check_(first_awaited);
  if (!warned_ && now - start_ > warning_delay(timeout_)) {
    warned_ = true;
    settings_.warn(rank_text(name) + " is still waiting for " + ranks_text(awaited()) +
                   " to join the group, and gives up after " + seconds_text(timeout_));
  }
  return now - start_ > timeout_;
}

Fault Participant::absence(const std::vector<int>& names, const std::string& hint) const {
  return {ErrorKind::Timeout,
          ranks_text(names) + " did not join the group within " + seconds_text(timeout_) + "\n" + hint, names};
}

}  // namespace shoal::comm
