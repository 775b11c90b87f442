// What the loss of a member means for a wait.

#include <algorithm>

#include "comm/faults/blame.hpp"
#include "comm/net/wording.hpp"

namespace shoal::comm {
namespace {

using How = Departure::How;

// A rank may die just after its last contribution, so a call in flight goes on for as long as it keeps moving.
constexpr Milliseconds kGraceAfterFault{300};
// A sender's farewell can overtake its last message, by a retransmission or two.
constexpr Milliseconds kGraceAfterFarewell{700};
// A halted rank gets this long to catch its error and make its next call. Further down a chain of ranks that wait for
// each other the grace is short, or the last of them would hear late.
constexpr Milliseconds kGraceAfterHalt{300};
constexpr Milliseconds kGraceAfterRelayedHalt{25};
// Deaths further apart than this are taken as cause and effect.
constexpr Milliseconds kTogether{50};

constexpr const char* kOwedMessage = "the send or receive that another was waiting for";

bool has_stalled(const Situation& situation, Instant event, Milliseconds grace) {
  return situation.stalled_since && situation.now - std::max(event, *situation.stalled_since) > grace;
}

const Absence* first_loss(const News& news) {
  const auto found = std::ranges::find_if(news.absences, [](const Absence& a) { return a.how != How::Left; });
  return found == news.absences.end() ? nullptr : &*found;
}

Fault halt_fault(const Halt& halt, const std::vector<int>& names) {
  Fault fault = halt.cause;
  fault.message += "\nThat stopped " + rank_text(names[halt.member]) + ", which others were waiting for.";
  return fault;
}

/// A call that a program makes when it already knows of the loss is part of its recovery, in which ranks may be slow.
bool is_held_up_by(const Halt& halt, const News& news, const Situation& situation, std::size_t members) {
  const auto made_knowingly = [&](int culprit) {
    const auto loss = news.known_losses.find(culprit);
    if (loss == news.known_losses.end()) return false;
    return situation.call > 0 ? situation.call > loss->second.issued : situation.issued > loss->second.when;
  };
  if (std::ranges::all_of(halt.cause.culprits, made_knowingly)) return false;
  if (situation.call > 0) return situation.call > halt.issued;
  const bool nobody_else = situation.peer == Situation::kAnyone && news.halts.size() + 1 == members;
  return situation.issued && (halt.member == situation.peer || nobody_else);
}

Fault loss_fault(const News& news, const Absence& first, const std::vector<int>& names) {
  // A rank that ends after another's loss has halted it is no new fault.
  const auto halt = std::ranges::find(news.halts, first.member, &Halt::member);
  if (halt != news.halts.end() && news.known_losses.empty()) return halt_fault(*halt, names);
  std::vector<int> culprits;
  for (const Absence& absence : news.absences) {
    const bool together = first.how == How::Unreachable || std::chrono::abs(absence.when - first.when) <= kTogether;
    if (absence.how == first.how && together) culprits.push_back(names[absence.member]);
  }
  std::ranges::sort(culprits);
  if (first.how == How::Died) {
    return {ErrorKind::PeerLost,
            ranks_text(culprits) + " died\nThe process on " + first.place +
                " ended without leaving the group, or its connection broke. Its own output says why, or the kernel's "
                "log if it ran out of memory.",
            culprits};
  }
  if (news.cut_off) {
    std::vector<int> this_side = names;
    std::erase_if(this_side, [&](int name) { return std::ranges::binary_search(culprits, name); });
    culprits = this_side;
  }
  return {ErrorKind::PeerLost,
          ranks_text(culprits) + " became unreachable\n" +
              (news.cut_off ? "This host is cut off from most of the job."
                            : "The host " + first.place + " is down or cut off.") +
              " SHOAL_PEER_TIMEOUT sets how long an outage may last.",
          culprits};
}

Fault early_leave_fault(const Absence& absence, const std::string& owed, const std::vector<int>& names) {
  const int name = names[absence.member];
  if (absence.cause) {
    Fault fault = *absence.cause;
    fault.message += "\nThat made " + rank_text(name) + " leave this group.";
    return fault;
  }
  return {ErrorKind::PeerLost,
          rank_text(name) + " left the group without " + owed +
              "\nIt exited or destroyed the group. Its own output shows whether an exception made it do so.",
          {name}};
}

}  // namespace

std::optional<Fault> known_fault(const News& news, const std::vector<int>& names) {
  if (news.verdict) return news.verdict->fault;
  const Absence* loss = first_loss(news);
  return loss ? std::optional(loss_fault(news, *loss, names)) : std::nullopt;
}

std::optional<Fault> find_obstacle(const News& news, const Situation& situation, const std::vector<int>& names,
                                   bool permissive) {
  const bool collective = situation.call > 0;
  const auto stalled_after = [&](Instant event, Milliseconds grace) { return has_stalled(situation, event, grace); };
  if (news.verdict) {
    const bool hopeless = !situation.stalled_since || (collective && situation.call >= news.verdict->call);
    if (hopeless || stalled_after(news.verdict_time, kGraceAfterFault)) return news.verdict->fault;
  }
  if (permissive && !collective) return std::nullopt;
  if (const Absence* loss = first_loss(news)) {
    // No member finishes a collective before all have entered it, so the dead cannot have done their part in this one.
    const bool hopeless = collective && !situation.stalled_since;
    if (hopeless || stalled_after(loss->when, kGraceAfterFault)) return known_fault(news, names);
  }
  for (const Absence& absence : news.absences) {
    if (absence.how != How::Left) continue;
    std::string owed;
    if (collective && absence.finished) {
      if (*absence.finished < situation.call) owed = "making call " + std::to_string(*absence.finished + 1);
    } else if (collective && (!situation.stalled_since || stalled_after(absence.when, kGraceAfterFarewell))) {
      owed = "making the call that others were in";
    }
    const bool nobody_else = situation.peer == Situation::kAnyone && news.absences.size() + 1 == names.size();
    if (!collective && (absence.member == situation.peer || nobody_else) &&
        stalled_after(absence.when, kGraceAfterFarewell)) {
      owed = kOwedMessage;
    }
    if (!owed.empty()) return known_fault(news, names).value_or(early_leave_fault(absence, owed, names));
  }
  if (permissive) return std::nullopt;
  for (const Halt& halt : news.halts) {
    if (is_held_up_by(halt, news, situation, names.size()) &&
        stalled_after(halt.when, halt.relayed ? kGraceAfterRelayedHalt : kGraceAfterHalt))
      return halt_fault(halt, names);
  }
  return std::nullopt;
}

std::optional<Fault> find_lost_peer(const News& news, const Situation& situation, const std::vector<int>& names) {
  const bool nobody_else = situation.peer == Situation::kAnyone && news.absences.size() + 1 == names.size();
  const auto gone = nobody_else ? std::ranges::max_element(news.absences, {}, &Absence::when)
                                : std::ranges::find(news.absences, situation.peer, &Absence::member);
  if (gone == news.absences.end()) return std::nullopt;
  const bool left = gone->how == How::Left;
  const Milliseconds grace = left ? kGraceAfterFarewell : kGraceAfterFault;
  if (situation.stalled_since && !has_stalled(situation, gone->when, grace)) return std::nullopt;
  // Without a peer of its own, the message may have been waiting for any of those that died.
  if (const Absence* loss = first_loss(news); loss && nobody_else) return loss_fault(news, *loss, names);
  const auto halt = std::ranges::find(news.halts, gone->member, &Halt::member);
  if (halt != news.halts.end()) return halt_fault(*halt, names);
  return left ? early_leave_fault(*gone, kOwedMessage, names) : loss_fault(news, *gone, names);
}

}  // namespace shoal::comm
