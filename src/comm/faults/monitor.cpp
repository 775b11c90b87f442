#include "comm/faults/monitor.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace shoal::comm {
namespace {

// No group has this context. An inquiry about it is a survey of the whole job.
constexpr std::uint64_t kWholeJob = 0;
constexpr Milliseconds kAskEvery{200};
// Silence is counted in ticks of the control thread, so that a machine too busy to read answers blames nobody for it.
constexpr std::uint64_t kTicksOfSilence = 6;
constexpr Milliseconds kInquiryLapses{1000};
constexpr Milliseconds kBlockLapses{300};
constexpr Milliseconds kFarewellDelay{250};
constexpr Milliseconds kRecently{10'000};
// News is kept for a group that this rank has not opened, since it may be about to. Most are other ranks' groups.
constexpr std::size_t kMostForeignContexts = 512;
constexpr std::size_t kMostClaims = 256;

}  // namespace

void Monitor::open(std::uint64_t context, const History& history) {
  const std::lock_guard lock(mutex_);
  Context& state = context_of(context);
  state.history = &history;
  for (const int name : learnt_) state.known_losses[name] = {};
}

void Monitor::declare(const Claim& claim) {
  const std::lock_guard lock(mutex_);
  own_claims_.push_back(claim);
  if (own_claims_.size() > kMostClaims) own_claims_.pop_front();
  for (const Claim& theirs : claims_) {
    if (std::ranges::count(own_claims_, theirs.context, &Claim::context) > 0) continue;
    for (Verdict& verdict : blame_claims(claim, theirs)) adopt(std::move(verdict));
  }
}

void Monitor::spread_claim(std::uint64_t context) {
  const std::lock_guard lock(mutex_);
  const auto claim = std::ranges::find(own_claims_, context, &Claim::context);
  if (claim != own_claims_.end() && std::ranges::count(claims_, context, &Claim::context) == 0)
    channel_.tell_everyone(*claim);
}

void Monitor::hear_claim(const Claim& theirs) {
  if (std::ranges::count(claims_, theirs.context, &Claim::context) == 0) claims_.push_back(theirs);
  if (claims_.size() > kMostClaims) claims_.pop_front();
  // Ranks whose names for their groups are out of step still agree, if this one has made the same group.
  if (std::ranges::count(own_claims_, theirs.context, &Claim::context) > 0) return;
  for (const Claim& mine : own_claims_) {
    for (Verdict& verdict : blame_claims(mine, theirs)) adopt(std::move(verdict));
  }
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
    if (const auto halt = halt_of(members[member], context, state)) news.halts.emplace_back(*halt).member = member;
  }
  news.known_losses = state.known_losses;
  std::ranges::stable_sort(news.absences, {}, &Absence::when);
  const auto unreachable = [](const auto& entry) { return entry.second.how == Departure::How::Unreachable; };
  news.cut_off = 2 * std::ranges::count_if(gone_, unreachable) > roster_.size();
  return news;
}

std::optional<Halt> Monitor::halt_of(int rank, std::uint64_t context, const Context& state) const {
  const auto found = halted_.find(rank);
  if (found == halted_.end() || state.resumed.contains(rank) || state.closed.contains(rank)) return std::nullopt;
  const auto& [halted, when, resumed_somewhere] = found->second;
  const auto standing = std::ranges::find(halted.groups, context, &GroupProgress::context);
  // A group that the rank had not made yet is held up only until it shows that it carries on.
  const bool unmade = standing == halted.groups.end();
  if (unmade ? resumed_somewhere : standing->issued == Halted::kSpared) return std::nullopt;
  return Halt{0, unmade ? 0 : standing->issued, halted.cause, halted.relayed != 0, when};
}

void Monitor::learn(const std::vector<int>& lost) {
  const std::lock_guard lock(mutex_);
  for (const int name : lost) {
    if (!learnt_.insert(name).second) continue;
    for (auto& [context, state] : contexts_) {
      if (state.history) state.known_losses[name] = {state.history->issued(), Clock::now()};
    }
    ++epoch_;
  }
}

void Monitor::halt(const Fault& cause, bool relayed) {
  const std::lock_guard lock(mutex_);
  remember(cause);
  if (own_halt_ && own_halt_->cause.culprits == cause.culprits) return;
  // Counted first, so a call that is being issued either shows in its group's standing or resumes that group.
  ++halt_count_;
  Halted& halted = own_halt_.emplace(Halted{cause, static_cast<std::uint8_t>(relayed)});
  for (const auto& entry : contexts_) {
    const Context& state = entry.second;
    const auto known_when_made = [&](int name) {
      return state.known_losses.contains(name) && state.known_losses.at(name).when == Instant();
    };
    if (!state.history) continue;
    const bool spared = std::ranges::all_of(cause.culprits, known_when_made);
    halted.groups.push_back({entry.first, spared ? Halted::kSpared : state.history->issued()});
  }
  channel_.tell_everyone(halted);
}

void Monitor::resume(std::uint64_t context) {
  const std::lock_guard lock(mutex_);
  own_halt_.reset();
  channel_.tell_everyone(Resumed{context});
}

bool Monitor::is_gone(int rank) {
  const std::lock_guard lock(mutex_);
  return gone_.contains(rank);
}

void Monitor::adopt(Verdict verdict) {
  Context& state = context_of(verdict.context);
  if (state.verdict) return;
  channel_.tell_everyone(verdict);
  state.verdict = std::move(verdict);
  state.verdict_time = Clock::now();
  ++epoch_;
}

Fault Monitor::publish(const Verdict& verdict) {
  const std::lock_guard lock(mutex_);
  adopt(verdict);
  const Fault standing = context_of(verdict.context).verdict.value_or(verdict).fault;
  remember(standing);
  return standing;
}

void Monitor::fail_all(const Fault& fault) {
  const std::lock_guard lock(mutex_);
  // The first group may still be about to open.
  adopt({kFirstContext, 1, fault});
  for (const auto& [context, state] : contexts_) {
    if (state.history) adopt({context, 1, fault});
  }
}

void Monitor::remember(const Fault& fault) {
  last_fault_ = fault;
  last_fault_time_ = Clock::now();
  for (auto& [context, state] : contexts_) {
    if (state.history) state.finished_at_last_fault = state.history->finished();
  }
}

void Monitor::suspect(int rank) {
  const std::lock_guard lock(mutex_);
  suspects_.try_emplace(rank, Clock::now(), Departure::How::Died);
}

void Monitor::note_blocked_on(int rank, bool gave_up) {
  const std::lock_guard lock(mutex_);
  blocked_on_ = rank;
  blocked_until_ = Clock::now() + (gave_up ? kRecently : kBlockLapses);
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
  if (Clock::now() < blocked_until_) status.blocked_on = blocked_on_;
  return status;
}

std::optional<Monitor::Survey> Monitor::survey(std::uint64_t context, const std::vector<int>& members) {
  const std::lock_guard lock(mutex_);
  const Instant now = Clock::now();
  Context& state = context_of(context);
  OpenInquiry& inquiry = state.inquiry;
  if (inquiry.leader < 0 || now - inquiry.asked > kInquiryLapses)
    inquiry = {roster_.rank, now, now - 2 * kAskEvery, {}, ticks_};
  if (inquiry.leader != roster_.rank) return std::nullopt;
  if (now - inquiry.asked > kAskEvery) {
    inquiry.asked = now;
    channel_.tell_everyone(Inquiry{context});
  }
  inquiry.answers[roster_.rank] = status_in(context);

  Survey survey{Answers(members.size()), {}, true, std::chrono::duration_cast<Milliseconds>(now - inquiry.opened)};
  for (std::size_t member = 0; member < members.size(); ++member) {
    const int rank = members[member];
    if (inquiry.answers.contains(rank)) survey.answers[member] = inquiry.answers[rank];
    if (!state.closed.contains(rank)) continue;
    const std::uint64_t finished = state.closed[rank].finished.value_or(0);
    survey.answers[member] = {finished, finished};
  }
  for (const auto& [rank, status] : inquiry.answers) {
    if (status.blocked_on >= 0) survey.waits[rank] = status.blocked_on;
  }
  for (int rank = 0; rank < roster_.size(); ++rank)
    survey.settled &= inquiry.answers.contains(rank) || gone_.contains(rank);
  survey.settled |= ticks_ - inquiry.tick_of_news >= kTicksOfSilence;
  return survey;
}

// Of inquiries that overlap, the lowest rank's is the only one that everyone answers and passes on.
bool Monitor::answer(int origin, std::uint64_t context) {
  const Instant now = Clock::now();
  OpenInquiry& inquiry = context_of(context).inquiry;
  if (inquiry.leader >= 0 && inquiry.leader < origin && now - inquiry.asked <= kInquiryLapses) return false;
  inquiry = {origin, now, now, {}};
  channel_.reply(origin, Answer{context, status_in(context)});
  return true;
}

bool Monitor::on_message(int origin, const Body& body) {
  const std::lock_guard lock(mutex_);
  if (const auto* asked = std::get_if<Inquiry>(&body)) return answer(origin, asked->context);
  if (const auto* reply = std::get_if<Answer>(&body)) {
    OpenInquiry& inquiry = context_of(reply->context).inquiry;
    if (inquiry.answers.insert_or_assign(origin, reply->status).second) inquiry.tick_of_news = ticks_;
  }
  if (const auto* departure = std::get_if<Departure>(&body)) record(*departure);
  if (const auto* closed = std::get_if<Closed>(&body)) {
    context_of(closed->context).closed[origin] = {
        .finished = closed->finished, .cause = closed->cause, .when = Clock::now()};
    ++epoch_;
  }
  if (const auto* halted = std::get_if<Halted>(&body)) {
    halted_[origin] = {*halted, Clock::now()};
    for (auto& [context, state] : contexts_) state.resumed.erase(origin);
    ++epoch_;
  }
  if (const auto* resumed = std::get_if<Resumed>(&body); resumed && halted_.contains(origin)) {
    halted_[origin].resumed_somewhere = true;
    context_of(resumed->context).resumed.insert(origin);
    ++epoch_;
  }
  if (const auto* claim = std::get_if<Claim>(&body)) hear_claim(*claim);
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

// One silent link does not show which end is cut off, or who went with it. A survey does.
void Monitor::on_link_silent(int peer) {
  if (is_gone(peer)) return;
  std::vector<int> everyone(roster_.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  const std::optional<Survey> replies = survey(kWholeJob, everyone);
  if (!replies || !replies->settled) return;

  std::vector<int> unreachable;
  for (const int rank : everyone) {
    const auto answered_from_there = [&](int other) {
      return replies->answers[other] && roster_.cards[other].address.same_ip(roster_.cards[rank].address);
    };
    // A rank that is silent on a machine that answers is frozen, which is for the call's timeout to judge.
    if (rank == peer || (!replies->answers[rank] && std::ranges::none_of(everyone, answered_from_there)))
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
