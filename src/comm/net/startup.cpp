#include "comm/net/startup.hpp"

#include <algorithm>
#include <cerrno>
#include <map>
#include <optional>
#include <set>
#include <thread>
#include <utility>

#include "comm/hash.hpp"
#include "comm/net/admission.hpp"
#include "comm/net/anchor.hpp"
#include "comm/net/control_link.hpp"
#include "comm/net/transports.hpp"
#include "comm/net/wording.hpp"
#include "comm/os/sleep.hpp"
#include "comm/transport/tls/openssl.hpp"

namespace shoal::comm {
namespace {

constexpr Milliseconds kStartupTick{20};
constexpr Milliseconds kRootReplyLimit{2000};
constexpr Milliseconds kGuestReplyLimit{1000};
constexpr Milliseconds kTrialLimit{15'000};
// Another program may have taken the port in an invitation that an earlier group left.
constexpr Milliseconds kObjectionLimit{1000};

std::uint64_t digest_of_members(const Settings& settings) {
  Hash hash;
  for (const int name : settings.names) hash.add(name);
  return hash.value();
}

/// Ranks that list different members look under different keys, so an outsider can never take a member's place.
std::string invitation_key(const Settings& settings) {
  bool renamed = false;
  for (int rank = 0; rank < settings.size; ++rank) renamed = renamed || settings.names[rank] != rank;
  return "shoal/invitation" + (renamed ? "-" + std::to_string(digest_of_members(settings)) : "");
}

/// Where other hosts ask rank 0 to join.
class Entrance final : public Endpoint {
 public:
  Entrance(Address& address, Admission& admission) : tcp_(open_tcp_endpoint(address, false)), admission_(admission) {}

  std::unique_ptr<Connection> dial(std::string_view /*address*/) override { return nullptr; }
  pollfd to_poll() override { return tcp_->to_poll(); }

  std::unique_ptr<Connection> accept() override {
    std::unique_ptr<Connection> plain = tcp_->accept();
    if (!plain) return nullptr;
    was_tried = true;
    try {
      return admission_.secure(std::move(plain), Side::Accepting);
    } catch (const openssl::Unusable& error) {
      obstacle = error.what();  // It may be a stranger, at a job that needs no OpenSSL.
      errno = EAGAIN;
      return nullptr;
    }
  }

  bool was_tried = false;
  std::string obstacle;

 private:
  std::shared_ptr<Endpoint> tcp_;
  Admission& admission_;
};

/// What rank 0 and the others do alike.
class Attendee {
 protected:
  Attendee(const Settings& settings, Milliseconds timeout, const WaitCheck& check, Store& store)
      : settings_(settings),
        store_(store),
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

  /// With no cards yet. Its local socket must be there before any other rank has the table.
  Roster begin_roster(std::uint64_t job) const {
    Roster roster{.rank = settings_.rank, .job = job};
    // Where this fails the search for an anchor fails too, and says so.
    if (settings_.transport == Transport::Auto)
      roster.endpoints.local = open_local_endpoint(roster.local_name_of(settings_.rank));
    return roster;
  }

  Membership settle(Roster roster, const Invitation& invitation, Table table, const AnchorSearch& search) const {
    warn_of_fallback(search);
    roster.cards = std::move(table.cards);
    roster.flaw = std::move(table.flaw);
    roster.credentials.secret = settings_.encrypts ? table.secret : invitation.secret;
    if (settings_.encrypts && !roster.is_one_host()) roster.credentials.key = table.key;
    transports_.equip(roster);
    Doorman doorman(roster.credentials.secret, settings_.rank, settings_.size);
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
  Store& store_;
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
  Root(const Settings& settings, Milliseconds timeout, const WaitCheck& check, Store& store)
      : Attendee(settings, timeout, check, store),
        invitation_(draw_invitation()),
        admission_(settings, store, key_, invitation_.job),
        entrance_(std::make_shared<Entrance>(invitation_.root, admission_)),
        cards_(settings.size) {}

  Membership run() {
    Roster roster = begin_roster(invitation_.job);
    AnchorSearch search(settings_, invitation_.job);
    cards_[0] = card(search);
    try {
      collect_cards(search);
    } catch (const Error& error) {
      invitation_.failure = {error.kind(), error.what(), error.culprits()};
      tell_all(Verdict{.fault = *invitation_.failure});
      leave_word();
      throw;
    }
    Table table{.flaw = flaw_};
    for (std::optional<Card>& card : cards_) table.cards.push_back(std::move(card.value()));
    if (settings_.encrypts) {
      fill_random(&table.secret, sizeof table.secret);
      fill_random(&table.key, sizeof table.key);
    }
    tell_all(table);
    return settle(std::move(roster), invitation_, std::move(table), search);
  }

 private:
  Invitation draw_invitation() const {
    Invitation invitation{
        .root = address_, .protection = protection_of(settings_), .libfabric = transports_.card().libfabric.address};
    fill_random(&invitation.job, sizeof invitation.job);
    invitation.secret = {invitation.job};
    if (!settings_.encrypts) fill_random(&invitation.secret, sizeof invitation.secret);
    return invitation;
  }

  std::vector<int> missing() const {
    std::vector<int> names;
    for (int rank = 0; rank < settings_.size; ++rank) {
      if (!cards_[rank]) names.push_back(settings_.names[rank]);
    }
    return names;
  }

  int name_of(int rank) const { return rank < settings_.size ? settings_.names[rank] : rank; }

  /// For the ranks that come later, which would otherwise blame this one.
  void leave_word() const {
    try {
      store_.set(key_, encode(invitation_));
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
    if (!refusal_.empty()) throw absence(names.empty() ? missing() : names, refusal_).to_error();
    throw absence(names.empty() ? missing() : names,
                  any_stopped
                      ? "A process began to join and no longer answers. Check whether it is stopped or swapping."
                      : "Check that every rank was started, that all use the same store and list the same members, "
                        "and that they can reach " +
                            invitation_.root.to_string() + ". SHOAL_SOCKET_IFNAME chooses the network interface.")
        .to_error();
  }

  void collect_cards(AnchorSearch& search) {
    const std::string local_name = admission_.local_name();
    Doorman doorman(invitation_.secret, 0, settings_.size);
    doorman.watch({.local = local_name.empty() ? nullptr : open_local_endpoint(local_name), .tcp = {entrance_}});
    store_.set(key_, encode(invitation_));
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
      if (std::exchange(entrance_->was_tried, false)) look_for_refusals();
    }
  }

  void look_for_refusals() {
    if (invitation_.obstacle.empty() && !entrance_->obstacle.empty()) {
      invitation_.obstacle = entrance_->obstacle;
      store_.set(key_, encode(invitation_));
    }
    const std::optional<Fault> complaint = refusal_.empty() ? admission_.complaint() : std::nullopt;
    if (!complaint) return;
    // With a key file, the word of someone who lacks the key does not end the wait.
    if (!settings_.key) throw complaint->to_error();
    refusal_ = "A process was refused: " + complaint->message;
    settings_.warn(rank_text(settings_.names[0]) + " is waiting for the group to form. " + refusal_);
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
    if (!flaw_) flaw_ = check_group(rank, join);
  }

  /// As with a subgroup whose ranks list different members, it is the first call that reports this.
  std::optional<Fault> check_group(int rank, const Join& join) const {
    if (join.group == settings_.group_name && join.members == digest_of_members(settings_)) return std::nullopt;
    const std::string how = join.group == settings_.group_name ? "It lists other members."
                                                               : "It means the group '" + join.group +
                                                                     "', and this is '" + settings_.group_name + "'.";
    return Fault{ErrorKind::Mismatch,
                 "mismatch in a group: the process that joined as " + rank_text(name_of(rank)) +
                     " belongs to another\n" + how + " Give each group a store, or a prefix in it, of its own.",
                 {name_of(rank)}};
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

  Invitation invitation_;
  Admission admission_;
  std::shared_ptr<Entrance> entrance_;
  std::vector<std::optional<Card>> cards_;
  std::multimap<int, ControlLink> guests_;
  bool a_guest_is_out_of_time_ = false;
  std::string refusal_;
  std::optional<Fault> flaw_;
  std::optional<Instant> roll_called_;
  std::set<int> asked_;
  std::set<int> answered_;
};

class Guest : Attendee {
 public:
  Guest(const Settings& settings, Milliseconds timeout, const WaitCheck& check, Store& store)
      : Attendee(settings, timeout, check, store) {}

  Membership run() {
    for (Milliseconds pause{1};; pause = std::min(2 * pause, 5 * kStartupTick)) {
      const auto invitation = read_invitation();
      std::optional<Fault> failure = invitation ? invitation->failure : std::nullopt;
      if (invitation && !failure) {
        if (!admission_ || admission_->job() != invitation->job) {
          admission_.emplace(settings_, store_, key_, invitation->job);
          objection_.reset();
        }
        if (auto membership = follow(*invitation, *admission_)) return std::move(*membership);
      }
      if (failure && admission_ && admission_->job() == invitation->job) throw failure->to_error();
      // A failure that this rank did not see happen may be an earlier group's, with rank 0 yet to come.
      if (out_of_time()) {
        if (objection_) throw objection_->to_error();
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
    std::optional<std::string> value;
    try {
      value = store_.try_get(key_);
    } catch (const std::exception&) {
      if (objection_) throw objection_->to_error();  // Rank 0 has heard it, and taken the store with it.
      throw;
    }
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

  /// Waits on `descriptor()` until `outcome()` gives one. False too if the invitation seems to be a stale one.
  bool await(const Invitation& invitation, const std::function<pollfd()>& descriptor,
             const std::function<std::optional<bool>()>& outcome) {
    for (int tick = 1; !out_of_time(); ++tick) {
      std::vector descriptors = {descriptor()};
      wait_for_any(descriptors, kStartupTick);
      if (const std::optional<bool> result = outcome()) return *result;
      if (tick % 25 == 0 && read_invitation().value_or(invitation).job != invitation.job) return false;
    }
    return false;
  }

  /// Tells rank 0, and throws once it is clear that the invitation is a live one.
  void object(Admission& admission, const Fault& fault) {
    if (!objection_ || objection_->message != fault.message) {
      admission.complain(objection_.emplace(fault));
      objecting_since_ = Clock::now();
    }
    if (Clock::now() - objecting_since_ >= std::min(kObjectionLimit, timeout_ / 2)) throw fault.to_error();
  }

  /// Null if nothing answers, or if this rank has had to object.
  std::unique_ptr<Connection> reach_root(const Invitation& invitation, Admission& admission) {
    std::optional<Fault> objection = admission.objection_to(invitation);
    if (const std::string name = admission.local_name(); !objection && !name.empty()) {
      if (Descriptor local = dial_local(name); local || errno == EAGAIN) return connection_over(std::move(local));
    }
    std::unique_ptr<Connection> plain = transports_.dial(invitation.root);
    const auto has_connected = [&]() -> std::optional<bool> {
      const std::optional<int> error = outcome_of_dial(*plain->socket());
      return error ? std::optional(*error == 0) : std::nullopt;
    };
    const auto writable = [&] { return plain->to_poll(false, true); };
    if (!plain || !await(invitation, writable, has_connected)) return nullptr;

    const auto cannot_encrypt = [this](int rank, const std::string& why) {
      return Fault{
          ErrorKind::System, rank_text(settings_.names[rank]) + " cannot encrypt: " + why, {settings_.names[rank]}};
    };
    if (!objection && !invitation.obstacle.empty()) objection = cannot_encrypt(0, invitation.obstacle);
    try {
      if (!objection) return admission.secure(std::move(plain), Side::Dialling);
    } catch (const openssl::Unusable& error) {
      objection = cannot_encrypt(settings_.rank, error.what());
    }
    object(admission, objection.value());
    return nullptr;
  }

  std::optional<Membership> follow(const Invitation& invitation, Admission& admission) {
    ControlLink link(settings_.size);
    link.attach(reach_root(invitation, admission), Hello{.from = settings_.rank}.opening(invitation.secret));
    if (!link.is_attached()) return std::nullopt;
    std::vector<Message> messages;
    const auto is_welcome = [&]() -> std::optional<bool> {
      link.flush();
      const bool open = link.receive(messages);
      return open && messages.empty() ? std::nullopt : std::optional(!messages.empty());
    };
    const auto readable = [&] { return link.to_poll(); };
    if (!await(invitation, readable, is_welcome)) {
      if (const std::optional<Fault> objection = admission.objection_to(link.connection()))
        object(admission, *objection);
      return std::nullopt;
    }

    Roster roster = begin_roster(invitation.job);
    AnchorSearch search(settings_, invitation.job);
    Table table = await_table(link, invitation, search, std::move(messages));
    return settle(std::move(roster), invitation, std::move(table), search);
  }

  Table await_table(ControlLink& link, const Invitation& invitation, AnchorSearch& search,
                    std::vector<Message> messages) {
    const int root = settings_.names[0];
    bool joined = false;
    std::optional<Instant> asked;
    warned_ = true;  // Rank 0 knows who is missing, and warns.
    while (true) {
      const bool open = link.receive(messages);
      for (Message& message : std::exchange(messages, {})) {
        if (auto* table = std::get_if<Table>(&message.body)) return std::move(*table);
        if (auto* verdict = std::get_if<Verdict>(&message.body)) throw verdict->fault.to_error();
        if (std::holds_alternative<Inquiry>(message.body)) link.send(encode(Message{Answer{}}));
      }
      if (!open) throw Error(ErrorKind::PeerLost, rank_text(root) + " died while the group was forming", {root});
      search.advance();
      const bool may_join =
          search.done() &&
          (search.anchor() == 0 || transports_.try_libfabric(invitation, std::min(kTrialLimit, timeout_ / 4)));
      if (may_join && !std::exchange(joined, true)) {
        link.send(encode(Message{Join{card(search), settings_.size, settings_.chunk_bytes, settings_.group_name,
                                      digest_of_members(settings_)}}));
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

  std::optional<Admission> admission_;  // For the invitation that it followed last.
  std::optional<Fault> objection_;
  Instant objecting_since_;
  std::string hint_ =
      "It put nothing in the store. Check that it was started, and that all ranks use the same store and list the same "
      "members.";
};

}  // namespace

Membership meet(Store& store, const Settings& settings, Milliseconds timeout, const WaitCheck& check) {
  if (settings.size == 1) return {{.cards = {{.machine = machine_name()}}}, Doorman({}, 0, 1)};
  // With each peer a rank may come to have two connections for data, two for replies and one for control,
  // and in each direction its further streams, each with a bell if it has a helper.
  const std::size_t streams =
      std::max<std::size_t>(settings.interfaces.size(), 1) * settings.streams.value_or(kDefaultStreams);
  make_room_for_descriptors((5 + 4 * (streams - 1)) * settings.size);
  return settings.rank == 0 ? Root(settings, timeout, check, store).run()
                            : Guest(settings, timeout, check, store).run();
}

}  // namespace shoal::comm
