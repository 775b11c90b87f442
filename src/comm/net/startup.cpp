#include "comm/net/startup.hpp"

#include <map>
#include <optional>
#include <thread>
#include <utility>

#include "comm/net/anchor.hpp"
#include "comm/net/control_link.hpp"
#include "comm/net/wording.hpp"
#include "comm/os/sleep.hpp"

namespace shoal::comm {
namespace {

constexpr const char* kInvitationKey = "shoal/invitation";
constexpr Milliseconds kStartupTick{20};
constexpr Milliseconds kRootReplyLimit{2000};

/// What rank 0 and the others do alike.
class Attendee {
 protected:
  Attendee(const Settings& settings, Milliseconds timeout)
      : settings_(settings),
        timeout_(timeout),
        address_(local_address(settings.interface, settings.store_host)),
        listener_(listen_tcp(address_)) {}

  Card card(const AnchorSearch& search) const { return {address_, search.anchor(), machine_name()}; }

  Doorman open_doors(const Roster& roster) const {
    Doorman doorman(roster.invitation.secret, settings_.rank, settings_.size);
    if (settings_.transport == Transport::Tcp) return doorman;
    // Where this fails the search for an anchor fails too, and says so.
    if (Descriptor local = listen_local(roster.local_name_of(settings_.rank))) doorman.add_listener(std::move(local));
    return doorman;
  }

  void warn_of_fallback(const AnchorSearch& search) const {
    if (search.obstacle().empty()) return;
    settings_.warn(rank_text(settings_.names[settings_.rank]) + " cannot share memory (" + search.obstacle() +
                   "), so it uses TCP, which is slower. Set SHOAL_TRANSPORT=tcp to choose that outright.");
  }

  /// Returns true once past the deadline. Throws if the user interrupts.
  bool keep_time(const std::function<std::vector<int>()>& awaited) {
    const Instant now = Clock::now();
    const int name = settings_.names[settings_.rank];
    if (settings_.interrupted()) throw interruption(name).to_error();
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
  Instant start_ = Clock::now();
  bool warned_ = false;
  Address address_;
  Descriptor listener_;
};

class Root : Attendee {
 public:
  Root(const Settings& settings, Milliseconds timeout) : Attendee(settings, timeout), cards_(settings.size) {}

  Membership run(Store& store) {
    make_room_for_descriptors(settings_.size);
    Roster roster{.invitation = {.root = address_}};
    fill_random(&roster.invitation.secret, sizeof(Secret));
    fill_random(&roster.invitation.job, sizeof roster.invitation.job);
    Doorman doorman = open_doors(roster);
    doorman.add_listener(std::move(listener_));
    AnchorSearch search(settings_, roster.invitation.job);
    cards_[0] = card(search);
    store.set(kInvitationKey, encode(roster.invitation));
    try {
      collect_cards(doorman, search);
    } catch (const Error& error) {
      tell_all(Verdict{.fault = {error.kind(), error.what(), error.culprits()}});
      throw;
    }
    for (std::optional<Card>& card : cards_) roster.cards.push_back(std::move(card.value()));
    tell_all(Table{roster.cards});
    warn_of_fallback(search);
    return {std::move(roster), std::move(doorman)};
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

  void collect_cards(Doorman& doorman, AnchorSearch& search) {
    while (!missing().empty()) {
      if (keep_time([this] { return missing(); }) || a_guest_is_out_of_time_) {
        throw absence(missing(),
                      "Check that every rank was started, that all use the same store, and that they can reach " +
                          address_.to_string() + ". SHOAL_SOCKET_IFNAME chooses the network interface.")
            .to_error();
      }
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
            ->second.attach(std::move(arrival.socket), encode(Message{}));
      }
    }
  }

  void hear(int rank, ControlLink& link) {
    std::vector<Message> messages;
    const bool open = link.receive(messages);
    for (Message& message : messages) {
      if (auto* join = std::get_if<Join>(&message.body)) enrol(rank, *join);
      if (std::holds_alternative<Inquiry>(message.body)) a_guest_is_out_of_time_ = true;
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
        if (guest.mapped().has_unsent()) unsent.push_back({guest.mapped().socket().get(), POLLOUT, 0});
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
};

class Guest : Attendee {
 public:
  Guest(const Settings& settings, Milliseconds timeout, Store& store) : Attendee(settings, timeout), store_(store) {}

  Membership run() {
    for (Milliseconds pause{1};; pause = std::min(2 * pause, 5 * kStartupTick)) {
      if (const auto invitation = read_invitation()) {
        if (auto membership = follow(*invitation)) return std::move(*membership);
      }
      if (out_of_time()) throw absence({settings_.names[0]}, hint_).to_error();
      std::this_thread::sleep_for(pause);
    }
  }

 private:
  bool out_of_time() {
    return keep_time([this] { return std::vector{settings_.names[0]}; });
  }

  std::optional<Invitation> read_invitation() {
    const std::optional<std::string> value = store_.try_get(kInvitationKey);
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
    for (int tick = 1; link.socket() && !out_of_time(); ++tick) {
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

  std::optional<Membership> follow(const Invitation& invitation) {
    Roster roster{.rank = settings_.rank, .invitation = invitation};
    ControlLink link(settings_.size);
    link.attach(dial_tcp(invitation.root), roster.hello(0, Purpose::Join));
    std::vector<Message> messages;
    if (!await_welcome(link, invitation, messages)) return std::nullopt;

    Doorman doorman = open_doors(roster);
    doorman.add_listener(std::move(listener_));
    AnchorSearch search(settings_, invitation.job);
    roster.cards = await_table(link, search, std::move(messages));
    warn_of_fallback(search);
    return Membership{std::move(roster), std::move(doorman)};
  }

  std::vector<Card> await_table(ControlLink& link, AnchorSearch& search, std::vector<Message> messages) {
    const int root = settings_.names[0];
    bool joined = false;
    std::optional<Instant> asked;
    warned_ = true;  // Rank 0 knows who is missing, and warns.
    while (true) {
      const bool open = link.receive(messages);
      for (Message& message : std::exchange(messages, {})) {
        if (auto* table = std::get_if<Table>(&message.body)) return std::move(table->cards);
        if (auto* verdict = std::get_if<Verdict>(&message.body)) throw verdict->fault.to_error();
      }
      if (!open) throw Error(ErrorKind::PeerLost, rank_text(root) + " died while the group was forming", {root});
      search.advance();
      if (search.done() && !std::exchange(joined, true)) {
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
      wait_for_any(descriptors, kStartupTick);
    }
  }

  Store& store_;
  std::string hint_ = "It put nothing in the store. Check that it was started, and that all ranks use the same store.";
};

}  // namespace

Membership meet(Store& store, const Settings& settings, Milliseconds timeout) {
  if (settings.size == 1) return {{.cards = {{.machine = machine_name()}}}, Doorman({}, 0, 1)};
  return settings.rank == 0 ? Root(settings, timeout).run(store) : Guest(settings, timeout, store).run();
}

}  // namespace shoal::comm
