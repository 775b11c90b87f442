// Rank 0 invites the others, collects their cards, and sends all of them the table.

#include <algorithm>
#include <cerrno>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "comm/codec.hpp"
#include "comm/net/control/control_link.hpp"
#include "comm/net/startup/admission.hpp"
#include "comm/net/startup/participant.hpp"
#include "comm/net/wording.hpp"
#include "comm/os/sleep.hpp"
#include "comm/transport/tls/openssl.hpp"

namespace shoal::comm {
namespace {

constexpr Milliseconds kJoinerReplyLimit{1000};

/// Where other hosts ask rank 0 to join.
class JoinEndpoint final : public Endpoint {
 public:
  JoinEndpoint(Address& address, Admission& admission)
      : tcp_(open_tcp_endpoint(address, false)), admission_(admission) {}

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

class Root : Participant {
 public:
  Root(const Settings& settings, Milliseconds timeout, const WaitCheck& check, Store& store)
      : Participant(settings, timeout, check, store),
        invitation_(draw_invitation()),
        admission_(settings, store, key_, invitation_.job),
        join_endpoint_(std::make_shared<JoinEndpoint>(invitation_.root, admission_)),
        cards_(settings.size) {}

  Joined run() {
    Roster roster = begin_roster(invitation_.job);
    HostLeaderSearch search(settings_, invitation_.job);
    cards_[0] = card(search);
    try {
      collect_cards(search);
    } catch (const Error& error) {
      invitation_.failure = {error.kind(), error.what(), error.culprits()};
      tell_all(Verdict{.fault = *invitation_.failure});
      store_failure();
      throw;
    }
    Table table{.flaw = flaw_};
    for (std::optional<Card>& card : cards_) table.cards.push_back(std::move(card.value()));
    if (settings_.encrypts) {
      fill_random(&table.secret, sizeof table.secret);
      fill_random(&table.key, sizeof table.key);
    }
    tell_all(table);
    return finish_roster(std::move(roster), invitation_, std::move(table), search);
  }

 private:
  Invitation draw_invitation() const {
    Invitation invitation{.root = address_,
                          .authentication = authentication_of(settings_),
                          .libfabric = transports_.card().libfabric.address};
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
  void store_failure() const {
    try {
      store_.set(key_, codec::encode(invitation_));
    } catch (const std::exception& error) {
      if (settings_.interrupted()) return;  // A recovery has closed the store.
      settings_.warn(std::string("the reason why the group did not form cannot be stored: ") + error.what());
    }
  }

  /// A joiner may lack its card only because the leader of its host has stopped, so at the deadline all are asked
  /// whether they still run. Throws once that shows who is to blame.
  void blame_the_absent() {
    if (!first_asked_) first_asked_ = Clock::now();
    for (auto& [rank, link] : joiners_) {
      if (asked_.insert(rank).second) link.send(encode(Message{Inquiry{}}));
    }
    if (answered_.size() < asked_.size() && Clock::now() - *first_asked_ < kJoinerReplyLimit) return;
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
                      : hint_for_absence())
        .to_error();
  }

  std::string hint_for_absence() const {
    const std::string& host = settings_.store_host;
    const bool is_on_loopback_unasked = address_.is_loopback() && settings_.interfaces.empty() && !host.empty() &&
                                        host != "localhost" && !host.starts_with("127.") && host != "::1";
    return std::string("Check that every rank was started, that all use the same store") +
           (settings_.key ? " and key" : "") + " and list the same members, and that they can reach " +
           invitation_.root.to_string() + ". " +
           (is_on_loopback_unasked ? kLoopbackHint : "SHOAL_SOCKET_IFNAME chooses the network interface.");
  }

  void collect_cards(HostLeaderSearch& search) {
    const std::string local_name = admission_.local_name();
    Acceptor acceptor(invitation_.secret, 0, settings_.size);
    acceptor.watch({.local = local_name.empty() ? nullptr : open_local_endpoint(local_name), .tcp = {join_endpoint_}});
    store_.set(key_, codec::encode(invitation_));
    while (!missing().empty()) {
      const auto first = static_cast<int>(std::ranges::find_if(cards_, std::logical_not()) - cards_.begin());
      if (check_deadline(first, [this] { return missing(); }) || a_joiner_is_out_of_time_) blame_the_absent();
      std::vector<pollfd> descriptors;
      for (const auto& [rank, link] : joiners_) descriptors.push_back(link.to_poll());
      acceptor.append_to(descriptors);
      search.append_to(descriptors);
      wait_for_any(descriptors, kStartupTick);
      search.advance();
      const pollfd* polled = descriptors.data();
      for (auto& [rank, link] : joiners_) {
        if ((polled++)->revents != 0) read_from(rank, link);
      }
      for (Arrival& arrival : acceptor.admit()) {
        if (arrival.hello.purpose != Purpose::Join) continue;
        joiners_.emplace(arrival.hello.from, settings_.size)
            ->second.attach(std::move(arrival.connection), encode(Message{}));
      }
      if (std::exchange(join_endpoint_->was_tried, false)) look_for_refusals();
    }
  }

  void look_for_refusals() {
    if (invitation_.obstacle.empty() && !join_endpoint_->obstacle.empty()) {
      invitation_.obstacle = join_endpoint_->obstacle;
      store_.set(key_, codec::encode(invitation_));
    }
    const std::optional<Fault> complaint = refusal_.empty() ? admission_.complaint() : std::nullopt;
    if (!complaint) return;
    // With a key file, the word of someone who lacks the key does not end the wait.
    if (!settings_.key) throw complaint->to_error();
    refusal_ = "A process was refused: " + complaint->message;
    settings_.warn(rank_text(settings_.names[0]) + " is waiting for the group to form. " + refusal_);
  }

  void read_from(int rank, ControlLink& link) {
    std::vector<Message> messages;
    link.flush();
    const bool open = link.receive(messages);
    for (Message& message : messages) {
      if (auto* join = std::get_if<Join>(&message.body)) enrol(rank, *join);
      if (std::holds_alternative<Inquiry>(message.body)) a_joiner_is_out_of_time_ = true;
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

  /// A joiner that cannot take the message in time finds the connection closed, and reports that.
  void tell_all(Body body) {
    // A table grows with the group, so only so many copies of it may wait to be sent.
    constexpr std::size_t kMostAtOnce = 64;
    const std::string encoded = encode(Message{std::move(body)});
    const Instant deadline = Clock::now() + timeout_;
    std::vector<decltype(joiners_)::node_type> sending;
    while (!joiners_.empty() || !sending.empty()) {
      while (!joiners_.empty() && sending.size() < kMostAtOnce) {
        sending.emplace_back(joiners_.extract(joiners_.begin())).mapped().send(encoded);
      }
      std::vector<pollfd> unsent;
      for (auto& joiner : sending) {
        joiner.mapped().flush();
        if (joiner.mapped().has_unsent()) unsent.push_back(joiner.mapped().to_poll(false));
      }
      std::erase_if(sending, [](const auto& joiner) { return !joiner.mapped().has_unsent(); });
      if (unsent.empty()) continue;
      if (Clock::now() > deadline || settings_.interrupted()) return;
      wait_for_any(unsent, kStartupTick);
    }
  }

  Invitation invitation_;
  Admission admission_;
  std::shared_ptr<JoinEndpoint> join_endpoint_;
  std::vector<std::optional<Card>> cards_;
  std::multimap<int, ControlLink> joiners_;
  bool a_joiner_is_out_of_time_ = false;
  std::string refusal_;
  std::optional<Fault> flaw_;
  std::optional<Instant> first_asked_;
  std::set<int> asked_;
  std::set<int> answered_;
};

}  // namespace

Joined meet_as_root(Store& store, const Settings& settings, Milliseconds timeout, const WaitCheck& check) {
  return Root(settings, timeout, check, store).run();
}

}  // namespace shoal::comm
