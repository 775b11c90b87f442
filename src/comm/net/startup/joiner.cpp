// A rank follows the invitation in the store to rank 0, sends its card, and waits for the table.

#include <algorithm>
#include <cerrno>
#include <optional>
#include <thread>
#include <utility>

#include "comm/net/control/control_link.hpp"
#include "comm/net/startup/admission.hpp"
#include "comm/net/startup/participant.hpp"
#include "comm/net/wording.hpp"
#include "comm/os/sleep.hpp"
#include "comm/transport/tls/openssl.hpp"

namespace shoal::comm {
namespace {

constexpr Milliseconds kRootReplyLimit{2000};
constexpr Milliseconds kTrialLimit{15'000};
// Another program may have taken the port in an invitation that an earlier group left.
constexpr Milliseconds kObjectionLimit{1000};

class Joiner : Participant {
 public:
  Joiner(const Settings& settings, Milliseconds timeout, const WaitCheck& check, Store& store)
      : Participant(settings, timeout, check, store) {}

  Joined run() {
    for (Milliseconds pause{1};; pause = std::min(2 * pause, 5 * kStartupTick)) {
      const auto invitation = read_invitation();
      std::optional<Fault> failure = invitation ? invitation->failure : std::nullopt;
      if (invitation && !failure) {
        if (!admission_ || admission_->job() != invitation->job) {
          admission_.emplace(settings_, store_, key_, invitation->job);
          objection_.reset();
        }
        if (auto joined = follow(*invitation, *admission_)) return std::move(*joined);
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
    return check_deadline(0, [this] { return std::vector{settings_.names[0]}; });
  }

  /// A rank on loopback belongs to a job on one machine, so no writer of the store can lead it to another.
  bool is_out_of_reach(const Invitation& invitation) const {
    return address_.is_loopback() && !invitation.root.is_loopback() && interface_with(invitation.root).empty();
  }

  std::optional<Invitation> read_invitation() {
    std::optional<std::string> value;
    try {
      value = store_.try_get(key_);
    } catch (const std::exception&) {
      if (objection_) throw objection_->to_error();  // Rank 0 has heard it, and taken the store with it.
      if (hint_ != kLoopbackHint) throw;
      throw Error(ErrorKind::PeerLost, rank_text(settings_.names[0]) + " gave up while the group was forming\n" + hint_,
                  {settings_.names[0]});
    }
    if (!value) return std::nullopt;
    const std::optional<Invitation> invitation = decode_invitation(*value);
    if (!invitation) {
      hint_ = "The store holds an invitation in another format. All ranks must run the same version of Shoal.";
    } else if (invitation->root.is_loopback() && !address_.is_loopback()) {
      hint_ = kLoopbackHint;
    } else if (is_out_of_reach(*invitation)) {
      hint_ = "It invites to " + invitation->root.to_string() +
              ", on another machine, but this rank listens on loopback. If the job has several machines, set "
              "SHOAL_SOCKET_IFNAME.";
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
    if (is_out_of_reach(invitation)) return nullptr;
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

  std::optional<Joined> follow(const Invitation& invitation, Admission& admission) {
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
    HostLeaderSearch search(settings_, invitation.job);
    Table table = await_table(link, invitation, search, std::move(messages));
    return finish_roster(std::move(roster), invitation, std::move(table), search);
  }

  Table await_table(ControlLink& link, const Invitation& invitation, HostLeaderSearch& search,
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
          (search.leader() == 0 || transports_.try_libfabric(invitation, std::min(kTrialLimit, timeout_ / 4)));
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

Joined meet_as_joiner(Store& store, const Settings& settings, Milliseconds timeout, const WaitCheck& check) {
  return Joiner(settings, timeout, check, store).run();
}

}  // namespace shoal::comm
