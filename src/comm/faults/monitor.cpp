#include "comm/faults/monitor.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace shoal::comm {
namespace {

// No group has this context. An inquiry about it is a roll call of the whole job.
constexpr std::uint64_t kRollCall = 0;
constexpr Milliseconds kAskEvery{200};
// Silence is counted in ticks of the control thread, so that a machine too busy to read answers blames nobody for it.
constexpr std::uint64_t kTicksOfSilence = 6;
constexpr Milliseconds kHearingLapses{1000};
constexpr Milliseconds kBlockLapses{300};
constexpr Milliseconds kFarewellDelay{250};
constexpr Milliseconds kRecently{10'000};
// News is kept for a group that this rank has not opened, since it may be about to. Most are other ranks' groups.
constexpr std::size_t kMostForeignContexts = 512;

}  // namespace

void Monitor::open(std::uint64_t context, const History& history) {
  const std::lock_guard lock(mutex_);
  context_of(context).history = &history;
}

void Monitor::close(std::uint64_t context) {
  const std::lock_guard lock(mutex_);
  announce_closed(context, context_of(context));
  contexts_.erase(context);
}

void Monitor::announce_closed(std::uint64_t context, const Context& state) {
  // A group that was made or used after the failure had carried on, so it is not being left because of that.
  const std::uint64_t finished = state.history->finished();
  channel_.tell_everyone(
      Closed{context, finished, state.finished_at_last_fault == finished ? recent_fault() : std::nullopt});
}

void Monitor::leave() {
  const std::lock_guard lock(mutex_);
  for (const auto& [context, state] : contexts_) {
    if (state.history) announce_closed(context, state);
  }
  channel_.say_farewell(Departure{Departure::How::Left, {roster_.rank}, recent_fault()});
}

bool Monitor::failed_recently() {
  const std::lock_guard lock(mutex_);
  return recent_fault().has_value();
}

std::optional<Fault> Monitor::recent_fault() const {
  return last_fault_ && Clock::now() - last_fault_time_ < kRecently ? last_fault_ : std::nullopt;
}

Monitor::Context& Monitor::context_of(std::uint64_t context) {
  const auto [entry, added] = contexts_.try_emplace(context);
  if (added && contexts_.size() > kMostForeignContexts + roster_.size()) {
    std::vector<std::pair<Instant, std::uint64_t>> foreign;
    for (const auto& [key, state] : contexts_) {
      if (!state.history && key != context) foreign.emplace_back(state.created, key);
    }
    if (foreign.size() >= kMostForeignContexts) contexts_.erase(std::ranges::min(foreign).second);
  }
  return entry->second;
}

News Monitor::news_for(std::uint64_t context, const std::vector<int>& members) {
  const std::lock_guard lock(mutex_);
  const Context& state = context_of(context);
  News news{state.verdict, state.verdict_time};
  for (int member = 0; member < std::ssize(members); ++member) {
    // A rank that closed this group in good order owes it nothing, whatever became of it afterwards.
    const std::map<int, Absence>& records = state.closed.contains(members[member]) ? state.closed : gone_;
    const auto record = records.find(members[member]);
    if (record != records.end()) news.absences.emplace_back(record->second).member = member;
  }
  std::ranges::stable_sort(news.absences, {}, &Absence::when);
  const auto unreachable = [](const auto& entry) { return entry.second.how == Departure::How::Unreachable; };
  news.cut_off = 2 * std::ranges::count_if(gone_, unreachable) > roster_.size();
  return news;
}

bool Monitor::is_gone(int rank) {
  const std::lock_guard lock(mutex_);
  return gone_.contains(rank);
}

Fault Monitor::pronounce(Verdict verdict) {
  const std::lock_guard lock(mutex_);
  Context& state = context_of(verdict.context);
  if (!state.verdict) {
    channel_.tell_everyone(verdict);
    state.verdict = std::move(verdict);
    state.verdict_time = Clock::now();
    ++epoch_;
  }
  last_fault_ = state.verdict->fault;
  last_fault_time_ = Clock::now();
  for (auto& [context, other] : contexts_) {
    if (other.history) other.finished_at_last_fault = other.history->finished();
  }
  return state.verdict->fault;
}

void Monitor::suspect(int rank) {
  const std::lock_guard lock(mutex_);
  suspects_.try_emplace(rank, Clock::now(), Departure::How::Died);
}

void Monitor::note_blocked_on(int rank) {
  const std::lock_guard lock(mutex_);
  blocked_on_ = rank;
  blocked_time_ = Clock::now();
}

void Monitor::record(const Departure& departure) {
  const Instant now = Clock::now();
  for (const int rank : departure.ranks) {
    const Card& card = roster_.cards[rank];
    gone_.try_emplace(rank, Absence{.how = departure.how,
                                    .cause = departure.cause,
                                    .place = card.machine + " (" + card.address.to_string() + ")",
                                    .when = now});
  }
  ++epoch_;
}

void Monitor::announce(Departure::How how, std::vector<int> ranks) {
  std::erase_if(ranks, [&](int rank) { return gone_.contains(rank); });
  if (ranks.empty()) return;
  const Departure departure{how, std::move(ranks)};
  channel_.tell_everyone(departure);
  record(departure);
}

Status Monitor::status_in(std::uint64_t context) {
  Status status;
  if (const History* history = context_of(context).history) status = history->status();
  if (Clock::now() - blocked_time_ < kBlockLapses) status.blocked_on = blocked_on_;
  return status;
}

std::optional<Monitor::Canvass> Monitor::canvass(std::uint64_t context, const std::vector<int>& members) {
  const std::lock_guard lock(mutex_);
  const Instant now = Clock::now();
  Context& state = context_of(context);
  Hearing& hearing = state.hearing;
  if (hearing.leader < 0 || now - hearing.asked > kHearingLapses)
    hearing = {roster_.rank, now, now - 2 * kAskEvery, {}, ticks_};
  if (hearing.leader != roster_.rank) return std::nullopt;
  if (now - hearing.asked > kAskEvery) {
    hearing.asked = now;
    channel_.tell_everyone(Inquiry{context});
  }
  hearing.answers[roster_.rank] = status_in(context);

  Canvass canvass{Answers(members.size()), {}, true, std::chrono::duration_cast<Milliseconds>(now - hearing.opened)};
  for (std::size_t member = 0; member < members.size(); ++member) {
    const int rank = members[member];
    if (hearing.answers.contains(rank)) canvass.answers[member] = hearing.answers[rank];
    if (!state.closed.contains(rank)) continue;
    const std::uint64_t finished = state.closed[rank].finished.value_or(0);
    canvass.answers[member] = {finished, finished};
  }
  for (const auto& [rank, status] : hearing.answers) {
    if (status.blocked_on >= 0) canvass.waits[rank] = status.blocked_on;
  }
  for (int rank = 0; rank < roster_.size(); ++rank)
    canvass.settled &= hearing.answers.contains(rank) || gone_.contains(rank);
  canvass.settled |= ticks_ - hearing.tick_of_news >= kTicksOfSilence;
  return canvass;
}

// Of inquiries that overlap, the lowest rank's is the only one that everyone answers and passes on.
bool Monitor::answer(int origin, std::uint64_t context) {
  const Instant now = Clock::now();
  Hearing& hearing = context_of(context).hearing;
  if (hearing.leader >= 0 && hearing.leader < origin && now - hearing.asked <= kHearingLapses) return false;
  hearing = {origin, now, now, {}};
  channel_.reply(origin, Answer{context, status_in(context)});
  return true;
}

bool Monitor::on_message(int origin, const Body& body) {
  const std::lock_guard lock(mutex_);
  if (const auto* inquiry = std::get_if<Inquiry>(&body)) return answer(origin, inquiry->context);
  if (const auto* reply = std::get_if<Answer>(&body)) {
    Hearing& hearing = context_of(reply->context).hearing;
    if (hearing.answers.insert_or_assign(origin, reply->status).second) hearing.tick_of_news = ticks_;
  }
  if (const auto* departure = std::get_if<Departure>(&body)) record(*departure);
  if (const auto* closed = std::get_if<Closed>(&body)) {
    context_of(closed->context).closed[origin] = {
        .finished = closed->finished, .cause = closed->cause, .when = Clock::now()};
    ++epoch_;
  }
  if (const auto* verdict = std::get_if<Verdict>(&body); verdict && !context_of(verdict->context).verdict) {
    Context& state = context_of(verdict->context);
    state.verdict = *verdict;
    state.verdict_time = Clock::now();
    ++epoch_;
  }
  return true;
}

void Monitor::on_link_ended(int peer, ControlChannel::Ending ending) {
  using Ending = ControlChannel::Ending;
  const std::lock_guard lock(mutex_);
  if (ending == Ending::Broke) {
    announce(Departure::How::Died, {peer});
  } else {
    // A rank that refuses a repair is gone, but it may have left in good order, with its farewell lost in the gap.
    suspects_.try_emplace(peer, Clock::now(),
                          ending == Ending::RefusedRepair ? Departure::How::Left : Departure::How::Died);
  }
}

// What was said while the network was split has not crossed the gap, so the failures are said again.
void Monitor::on_link_mended() {
  const std::lock_guard lock(mutex_);
  for (const auto& [context, state] : contexts_) {
    if (state.history && state.verdict) channel_.tell_everyone(*state.verdict);
  }
  for (const Departure::How how : {Departure::How::Died, Departure::How::Unreachable}) {
    Departure departure{how};
    for (const auto& [rank, absence] : gone_) {
      if (absence.how == how) departure.ranks.push_back(rank);
    }
    if (!departure.ranks.empty()) channel_.tell_everyone(departure);
  }
}

// One silent link does not show which end is cut off, or who went with it. A roll call does.
void Monitor::on_link_silent(int peer) {
  if (is_gone(peer)) return;
  std::vector<int> everyone(roster_.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  const std::optional<Canvass> roll = canvass(kRollCall, everyone);
  if (!roll || !roll->settled) return;

  std::vector<int> unreachable;
  for (const int rank : everyone) {
    const auto answered_from_there = [&](int other) {
      return roll->answers[other] && roster_.cards[other].address.same_ip(roster_.cards[rank].address);
    };
    // A rank that is silent on a machine that answers is frozen, which is for the call's timeout to judge.
    if (rank == peer || (!roll->answers[rank] && std::ranges::none_of(everyone, answered_from_there)))
      unreachable.push_back(rank);
  }
  const std::lock_guard lock(mutex_);
  announce(Departure::How::Unreachable, std::move(unreachable));
}

void Monitor::on_tick() {
  const std::lock_guard lock(mutex_);
  ++ticks_;
  std::erase_if(suspects_, [&](const auto& entry) {
    const auto& [since, how] = entry.second;
    if (Clock::now() - since <= kFarewellDelay) return false;
    announce(how, {entry.first});
    return true;
  });
}

}  // namespace shoal::comm
