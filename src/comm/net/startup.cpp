#include "comm/net/startup.hpp"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <thread>
#include <utility>

#include "comm/hash.hpp"
#include "comm/net/anchor.hpp"
#include "comm/net/control_link.hpp"
#include "comm/net/transports.hpp"
#include "comm/net/wording.hpp"
#include "comm/os/sleep.hpp"

namespace shoal::comm {
namespace {

constexpr Milliseconds kStartupTick{20};
constexpr Milliseconds kRootReplyLimit{2000};
constexpr Milliseconds kGuestReplyLimit{1000};
constexpr Milliseconds kTrialLimit{15'000};
// An earlier group with another key may still answer at the address that the store holds.
constexpr Milliseconds kKeyRefusalLimit{1000};
constexpr const char* kKeyAdvice = "All ranks must have the same key in SHOAL_KEY_FILE, or none may.";

/// Ranks that list different members look under different keys, so an outsider can never take a member's place.
std::string invitation_key(const Settings& settings) {
  Hash hash;
  bool renamed = false;
  for (int rank = 0; rank < settings.size; ++rank) {
    hash.add(settings.names[rank]);
    renamed = renamed || settings.names[rank] != rank;
  }
  return "shoal/invitation" + (renamed ? "-" + std::to_string(hash.value()) : "");
}

/// What rank 0 and the others do alike.
class Attendee {
 protected:
  Attendee(const Settings& settings, Milliseconds timeout, const WaitCheck& check)
      : settings_(settings),
        timeout_(timeout),
        check_(check),
        key_(invitation_key(settings)),
        transports_(settings),
        address_(transports_.card().address) {}

  Card card(const AnchorSearch& search) const {
    Card card = transports_.card();
    card.anchor = search.anchor();
    return card;
  }

  /// Whether libfabric is used is not known yet.
  Doorman open_doors(Roster& roster) const {
    roster.endpoints = transports_.endpoints();
    // Where this fails the search for an anchor fails too, and says so.
    if (settings_.transport == Transport::Auto)
      roster.endpoints.local = open_local_endpoint(roster.local_name_of(settings_.rank));
    Doorman doorman(roster.invitation.secret, settings_.rank, settings_.size);
    doorman.watch({.local = roster.endpoints.local, .tcp = roster.endpoints.tcp});
    return doorman;
  }

  Membership settle(Roster roster, Doorman doorman, const AnchorSearch& search) const {
    warn_of_fallback(search);
    const std::string fallback = transports_.choose(roster);
    if (settings_.rank == 0 && !fallback.empty()) settings_.warn(fallback);
    doorman.watch(roster.endpoints);
    return {std::move(roster), std::move(doorman)};
  }

  void warn_of_fallback(const AnchorSearch& search) const {
    if (search.obstacle().empty()) return;
    settings_.warn(rank_text(settings_.names[settings_.rank]) + " cannot share memory (" + search.obstacle() +
                   "), so it uses TCP, which is slower. Set SHOAL_TRANSPORT=tcp to choose that outright.");
  }

  /// Returns true once past the deadline. Throws if the user interrupts, or the caller's check does.
  bool keep_time(int first_awaited, const std::function<std::vector<int>()>& awaited) {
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

  Fault absence(const std::vector<int>& names, const std::string& hint) const {
    return {ErrorKind::Timeout,
            ranks_text(names) + " did not join the group within " + seconds_text(timeout_) + "\n" + hint, names};
  }

  const Settings& settings_;
  Milliseconds timeout_;
  const WaitCheck& check_;
  std::string key_;
  Instant start_ = Clock::now();
  bool warned_ = false;
  Transports transports_;
  Address address_;
};

class Root : Attendee {
 public:
  Root(const Settings& settings, Milliseconds timeout, const WaitCheck& check)
      : Attendee(settings, timeout, check), cards_(settings.size) {}

  Membership run(Store& store) {
    Roster roster{.invitation = {.root = address_,
                                 .encrypted = settings_.key.has_value(),
                                 .libfabric = transports_.card().libfabric.address}};
    fill_random(&roster.invitation.secret, sizeof(Secret));
    fill_random(&roster.invitation.job, sizeof roster.invitation.job);
    Doorman doorman = open_doors(roster);
    AnchorSearch search(settings_, roster.invitation.job);
    cards_[0] = card(search);
    store.set(key_, encode(roster.invitation));
    try {
      collect_cards(doorman, search);
    } catch (const Error& error) {
      const Fault fault{error.kind(), error.what(), error.culprits()};
      tell_all(Verdict{.fault = fault});
      roster.invitation.failure = fault;
      leave_word(store, roster.invitation);
      throw;
    }
    for (std::optional<Card>& card : cards_) roster.cards.push_back(std::move(card.value()));
    tell_all(Table{roster.cards});
    return settle(std::move(roster), std::move(doorman), search);
  }

 private:
  std::vector<int> missing() const {
    std::vector<int> names;
    for (int rank = 0; rank < settings_.size; ++rank) {
      if (!cards_[rank]) names.push_back(settings_.names[rank]);
    }
    return names;
  }

  int name_of(int rank) const { return rank < settings_.size ? settings_.names[rank] : rank; }

  std::string key_refusal() const {
    return std::string(settings_.key ? "A process with another key, or none," : "A process with a key") +
           " was refused. " + kKeyAdvice;
  }

  /// For the ranks that come later, which would otherwise blame this one.
  void leave_word(Store& store, const Invitation& invitation) const {
    try {
      store.set(key_, encode(invitation));
    } catch (const std::exception& error) {
      if (settings_.interrupted()) return;  // A recovery has closed the store.
      settings_.warn(std::string("the reason why the group did not form cannot be stored: ") + error.what());
    }
  }

  /// A guest may lack its card only because the anchor of its host has stopped, so at the deadline all are asked
  /// whether they still run. Throws once that shows who is to blame.
  void call_the_roll() {
    if (!roll_called_) roll_called_ = Clock::now();
    for (auto& [rank, link] : guests_) {
      if (asked_.insert(rank).second) link.send(encode(Message{Inquiry{}}));
    }
    if (answered_.size() < asked_.size() && Clock::now() - *roll_called_ < kGuestReplyLimit) return;
    std::vector<int> names;
    bool any_stopped = false;
    for (int rank = 1; rank < settings_.size; ++rank) {
      if (answered_.contains(rank)) continue;
      names.push_back(settings_.names[rank]);
      any_stopped = any_stopped || asked_.contains(rank);
    }
    if (refused_a_key_) throw absence(names.empty() ? missing() : names, key_refusal()).to_error();
    throw absence(names.empty() ? missing() : names,
                  any_stopped
                      ? "A process began to join and no longer answers. Check whether it is stopped or swapping."
                      : "Check that every rank was started, that all use the same store and list the same members, "
                        "and that they can reach " +
                            address_.to_string() + ". SHOAL_SOCKET_IFNAME chooses the network interface.")
        .to_error();
  }

  void collect_cards(Doorman& doorman, AnchorSearch& search) {
    while (!missing().empty()) {
      const auto first = static_cast<int>(std::ranges::find_if(cards_, std::logical_not()) - cards_.begin());
      if (keep_time(first, [this] { return missing(); }) || a_guest_is_out_of_time_) call_the_roll();
      std::vector<pollfd> descriptors;
      for (const auto& [rank, link] : guests_) descriptors.push_back(link.to_poll());
      doorman.append_to(descriptors);
      search.append_to(descriptors);
      wait_for_any(descriptors, kStartupTick);
      search.advance();
      const pollfd* polled = descriptors.data();
      for (auto& [rank, link] : guests_) {
        if ((polled++)->revents != 0) hear(rank, link);
      }
      for (Arrival& arrival : doorman.admit()) {
        if (arrival.hello.purpose != Purpose::Join) continue;
        guests_.emplace(arrival.hello.from, settings_.size)
            ->second.attach(std::move(arrival.connection), encode(Message{}));
      }
      // Anyone can knock, so a refusal does not end the wait.
      if (doorman.has_refused_a_key() && !std::exchange(refused_a_key_, true))
        settings_.warn(rank_text(settings_.names[0]) + " is waiting for the group to form. " + key_refusal());
    }
  }

  void hear(int rank, ControlLink& link) {
    std::vector<Message> messages;
    link.flush();
    const bool open = link.receive(messages);
    for (Message& message : messages) {
      if (auto* join = std::get_if<Join>(&message.body)) enrol(rank, *join);
      if (std::holds_alternative<Inquiry>(message.body)) a_guest_is_out_of_time_ = true;
      if (std::holds_alternative<Answer>(message.body)) answered_.insert(rank);
    }
    const int name = name_of(rank);
    if (!open)
      throw Error(ErrorKind::PeerLost, rank_text(name) + " died or gave up while the group was forming", {name});
  }

  void enrol(int rank, Join& join) {
    const auto refuse = [&](const std::string& what) {
      throw Error(ErrorKind::Mismatch, rank_text(name_of(rank)) + " " + what, {name_of(rank)});
    };
    const auto compare = [&](const std::string& setting, std::uint64_t theirs, std::uint64_t ours) {
      if (theirs == ours) return;
      refuse("joined with a " + setting + " of " + std::to_string(theirs) + ", but the group has " +
             std::to_string(ours));
    };
    compare("world size", join.size, settings_.size);
    compare("chunk size", join.chunk_bytes, settings_.chunk_bytes);
    if (const std::string conflict = transports_.conflict_with(join.card); !conflict.empty()) refuse(conflict);
    if (rank >= settings_.size || cards_[rank]) refuse("was claimed by two processes\nGive each process its own rank.");
    cards_[rank] = std::move(join.card);
  }

  /// A guest that cannot take the message in time finds the connection closed, and reports that.
  void tell_all(Body body) {
    // A table grows with the group, so only so many copies of it may wait to be sent.
    constexpr std::size_t kMostAtOnce = 64;
    const std::string encoded = encode(Message{std::move(body)});
    const Instant deadline = Clock::now() + timeout_;
    std::vector<decltype(guests_)::node_type> sending;
    while (!guests_.empty() || !sending.empty()) {
      while (!guests_.empty() && sending.size() < kMostAtOnce) {
        sending.emplace_back(guests_.extract(guests_.begin())).mapped().send(encoded);
      }
      std::vector<pollfd> unsent;
      for (auto& guest : sending) {
        guest.mapped().flush();
        if (guest.mapped().has_unsent()) unsent.push_back(guest.mapped().to_poll(false));
      }
      std::erase_if(sending, [](const auto& guest) { return !guest.mapped().has_unsent(); });
      if (unsent.empty()) continue;
      if (Clock::now() > deadline || settings_.interrupted()) return;
      wait_for_any(unsent, kStartupTick);
    }
  }

  std::vector<std::optional<Card>> cards_;
  std::multimap<int, ControlLink> guests_;
  bool a_guest_is_out_of_time_ = false;
  bool refused_a_key_ = false;
  std::optional<Instant> roll_called_;
  std::set<int> asked_;
  std::set<int> answered_;
};

class Guest : Attendee {
 public:
  Guest(const Settings& settings, Milliseconds timeout, const WaitCheck& check, Store& store)
      : Attendee(settings, timeout, check), store_(store) {}

  Membership run() {
    for (Milliseconds pause{1};; pause = std::min(2 * pause, 5 * kStartupTick)) {
      const auto invitation = read_invitation();
      std::optional<Fault> failure = invitation ? invitation->failure : std::nullopt;
      if (invitation && !failure) {
        followed_ = invitation->job;
        if (auto membership = follow(*invitation)) return std::move(*membership);
      }
      if (failure && followed_ == invitation->job) throw failure->to_error();
      // A failure that this rank did not see happen may be an earlier group's, with rank 0 yet to come.
      if (out_of_time()) {
        if (!failure) throw absence({settings_.names[0]}, hint_).to_error();
        failure->message += "\nThat made " + rank_text(settings_.names[0]) + " give up, and it has not tried again.";
        throw failure->to_error();
      }
      std::this_thread::sleep_for(pause);
    }
  }

 private:
  bool out_of_time() {
    return keep_time(0, [this] { return std::vector{settings_.names[0]}; });
  }

  std::optional<Invitation> read_invitation() {
    const std::optional<std::string> value = store_.try_get(key_);
    if (!value) return std::nullopt;
    const std::optional<Invitation> invitation = decode_invitation(*value);
    if (!invitation) {
      hint_ = "The store holds an invitation in another format. All ranks must run the same version of Shoal.";
    } else if (invitation->root.is_loopback() && !address_.is_loopback()) {
      hint_ =
          "It listens on loopback, which other hosts cannot reach, probably because the store's host name "
          "resolves to loopback there. Give the store's address as a number, or set SHOAL_SOCKET_IFNAME.";
    } else {
      hint_ = "Nothing answered at " + invitation->root.to_string() +
              ". Check the firewall, or choose another network interface with SHOAL_SOCKET_IFNAME.";
    }
    return invitation;
  }

  /// Returns true when rank 0 answers, and false if the invitation seems to be a stale one.
  bool await_welcome(ControlLink& link, const Invitation& invitation, std::vector<Message>& messages) {
    for (int tick = 1; link.is_attached() && !out_of_time(); ++tick) {
      std::vector descriptors = {link.to_poll()};
      wait_for_any(descriptors, kStartupTick);
      link.flush();
      const bool open = link.receive(messages);
      if (!messages.empty()) return true;
      if (!open) return false;
      if (tick % 25 == 0 && read_invitation().value_or(invitation).job != invitation.job) return false;
    }
    return false;
  }

  /// For a link that got no welcome. Throws once it is clear that the key is why.
  void check_key(const ControlLink& link, const Invitation& invitation) {
    const bool differs = link.is_forged() || (invitation.encrypted != 0) != settings_.key.has_value();
    if (!differs || !link.is_attached() || !has_been_connected(link.socket())) return refused_since_.reset();
    if (!refused_since_) refused_since_ = Clock::now();
    if (Clock::now() - *refused_since_ < std::min(kKeyRefusalLimit, timeout_ / 2)) return;
    const std::vector<int> names = {settings_.names[settings_.rank], settings_.names[0]};
    const std::string how = !settings_.key              ? " has no key, but " + rank_text(names[1]) + " has one"
                            : invitation.encrypted == 0 ? " has a key, but " + rank_text(names[1]) + " has none"
                                                        : " has another key than " + rank_text(names[1]);
    throw Error(ErrorKind::Mismatch, rank_text(names[0]) + how + "\n" + kKeyAdvice, names);
  }

  std::optional<Membership> follow(const Invitation& invitation) {
    Roster roster{.rank = settings_.rank, .invitation = invitation};
    ControlLink link(settings_.size);
    link.attach(transports_.endpoints().tcp.front()->dial(tcp_address(invitation.root)),
                roster.hello(0, Purpose::Join));
    std::vector<Message> messages;
    if (!await_welcome(link, invitation, messages)) {
      check_key(link, invitation);
      return std::nullopt;
    }

    Doorman doorman = open_doors(roster);
    AnchorSearch search(settings_, invitation.job);
    roster.cards = await_table(link, invitation, search, std::move(messages));
    return settle(std::move(roster), std::move(doorman), search);
  }

  std::vector<Card> await_table(ControlLink& link, const Invitation& invitation, AnchorSearch& search,
                                std::vector<Message> messages) {
    const int root = settings_.names[0];
    bool joined = false;
    std::optional<Instant> asked;
    warned_ = true;  // Rank 0 knows who is missing, and warns.
    while (true) {
      const bool open = link.receive(messages);
      for (Message& message : std::exchange(messages, {})) {
        if (auto* table = std::get_if<Table>(&message.body)) return std::move(table->cards);
        if (auto* verdict = std::get_if<Verdict>(&message.body)) throw verdict->fault.to_error();
        if (std::holds_alternative<Inquiry>(message.body)) link.send(encode(Message{Answer{}}));
      }
      if (!open) throw Error(ErrorKind::PeerLost, rank_text(root) + " died while the group was forming", {root});
      search.advance();
      const bool may_join =
          search.done() &&
          (search.anchor() == 0 || transports_.try_libfabric(invitation, std::min(kTrialLimit, timeout_ / 4)));
      if (may_join && !std::exchange(joined, true)) {
        link.send(encode(Message{Join{card(search), settings_.size, settings_.chunk_bytes}}));
      }
      if (out_of_time() && !asked) {
        link.send(encode(Message{Inquiry{}}));
        asked = Clock::now();
      }
      if (asked && Clock::now() - *asked > kRootReplyLimit) {
        throw Error(ErrorKind::Timeout, rank_text(root) + " stopped answering while the group was forming", {root});
      }
      link.flush();
      std::vector descriptors = {link.to_poll()};
      search.append_to(descriptors);
      transports_.append_to(descriptors);
      wait_for_any(descriptors, kStartupTick);
    }
  }

  Store& store_;
  std::optional<std::uint64_t> followed_;
  std::optional<Instant> refused_since_;
  std::string hint_ =
      "It put nothing in the store. Check that it was started, and that all ranks use the same store and list the same "
      "members.";
};

}  // namespace

Membership meet(Store& store, const Settings& settings, Milliseconds timeout, const WaitCheck& check) {
  if (settings.size == 1) return {{.cards = {{.machine = machine_name()}}}, Doorman({}, 0, 1)};
  // With each peer a rank may come to have two connections for data, two for replies and one for control,
  // and in each direction its further streams.
  const std::size_t streams =
      std::max<std::size_t>(settings.interfaces.size(), 1) * settings.streams.value_or(kDefaultStreams);
  make_room_for_descriptors((5 + 2 * (streams - 1)) * settings.size);
  return settings.rank == 0 ? Root(settings, timeout, check).run(store) : Guest(settings, timeout, check, store).run();
}

}  // namespace shoal::comm
