#include "comm/group/point_to_point.hpp"

#include <sched.h>

#include <algorithm>
#include <exception>
#include <utility>
#include <vector>

#include "comm/faults/watch.hpp"
#include "comm/net/wording.hpp"

namespace shoal::comm {
namespace {

std::string contents_text(const Envelope& envelope) {
  const auto type =
      static_cast<DataType>(std::min(envelope.check, static_cast<std::uint64_t>(DataType::Float8E5M2Fnuz)));
  return "count=" + std::to_string(envelope.bytes / size_of(type)) + ", dtype=" + std::string(to_string(type));
}

}  // namespace

void PointToPoint::start(MessageCall call, const std::shared_ptr<Request::State>& request) {
  const Members& members = health_.members();
  health_.note_activity();
  std::unique_lock lock(mutex_);
  if (!queue_) queue_.emplace().candidates = members.ranks;
  if (!closing_) thread_.ensure_running("shoal-p2p", request->health, [this] { serve(); });

  const std::uint64_t number = request->number = ++issued_;
  request->peer = call.member;
  Pending& pending = messages_[number];
  pending.call = std::move(call);
  pending.request = request;
  pending.is_send = pending.call.is_send;
  if (pending.call.member != Situation::kAnyone) pending.peer = members.ranks[pending.call.member];
  pending.envelope = {members.context, pending.call.tag, static_cast<std::uint64_t>(pending.call.type),
                      pending.call.data.bytes};
  pending.takes_any_that_fits = members.permissive;
  pending.cursor = Cursor({&pending.call.data, 1});

  std::optional<Error> error;
  bool ended = false;
  try {
    health_.check({.peer = pending.call.member});
    // A small send would otherwise end at once, and be lost without a word.
    if (members.permissive && pending.is_send) error = health_.lost_peer({.peer = pending.call.member});
    ended = error || messenger_.post(pending, *queue_);
  } catch (const std::exception&) {
    error = current_failure();
    ended = messenger_.cancel(pending);
  }
  if (!ended) {
    if (pending.call.timed_from_start) start_clock(number, pending);
    if (!dozing_) queue_->bell.ring();
    return;
  }
  const auto removed = remove(number);
  lock.unlock();
  request->finish(error ? Outcome{error} : outcome_of(pending));
}

// It ends no message but its own, since the others' completions must not run on this thread.
void PointToPoint::progress(Request::State& request, Instant deadline) {
  constexpr std::chrono::microseconds kPatience{1000};
  constexpr std::chrono::microseconds kSpin{3};  // A prompt answer from this host comes sooner than a yield returns.
  if (!dozing_ && !request.is_fresh()) return;
  std::uint64_t events = 0;
  Instant moved = Clock::now();
  // Timeouts and interrupts are looked at only by a wait that has given up.
  deadline = std::min(deadline, moved + kNap);
  for (Instant now = moved; now < std::min(deadline, moved + kPatience); now = Clock::now()) {
    if (request.done.load(std::memory_order_acquire)) return;
    waits_are_prompt_ = true;
    if (std::unique_lock driver(driver_, std::defer_lock); dozing_ && driver.try_lock()) {
      try {
        if (const std::uint64_t before = std::exchange(events, drive()); events != before) moved = now;
      } catch (const std::exception&) {
        current_failure();
        return;
      }
      const auto is_mine = [&](const Transfer* each) {
        return static_cast<const Pending*>(each)->request.get() == &request;
      };
      if (std::erase_if(ended_, is_mine) > 0) {
        std::unique_lock lock(mutex_);
        const auto removed = remove(request.number);
        lock.unlock();
        driver.unlock();
        return request.finish(outcome_of(removed.mapped()));
      }
    }
    if (now - moved > kSpin) sched_yield();
  }
}

void PointToPoint::note_wait(const Request::State& request, bool timed) {
  const std::lock_guard lock(mutex_);
  const auto found = messages_.find(request.number);
  if (found == messages_.end()) return;
  waited_for_.insert(request.number);
  if (timed) start_clock(request.number, found->second);
  if (dozing_.exchange(false)) queue_->bell.ring();
}

void PointToPoint::start_clock(std::uint64_t number, Pending& pending) {
  if (pending.timed_since) return;
  pending.timed_since = Clock::now();
  pending.alarm = *pending.timed_since + warning_delay(pending.call.timeout);
  alarms_.emplace(pending.alarm, number);
  waited_for_.insert(number);
}

PointToPoint::Messages::node_type PointToPoint::remove(std::uint64_t number) {
  Messages::node_type removed = messages_.extract(number);
  alarms_.erase({removed.mapped().alarm, number});
  waited_for_.erase(number);
  return removed;
}

void PointToPoint::serve() {
  for (Instant last_look;;) {
    std::unique_lock driver(driver_);
    try {
      finish_ended();  // What a waiting caller has left, also if driving keeps failing.
      drive();
      finish_ended();
      if (Clock::now() - last_look >= kNap) {
        last_look = Clock::now();
        watch_peers();
        watch_clocks();
      }
    } catch (const std::exception&) {
      cancel(current_failure(), [](const MessageCall& /*call*/) { return true; });
    }
    std::unique_lock lock(mutex_);
    // Receives go on for as long as sends do, or two ranks that send to each other would both wait in vain.
    if (closing_ && !time_the_sends()) {
      lock.unlock();
      cancel({ErrorKind::Aborted, "the group was destroyed while a receive was pending"},
             [](const MessageCall& call) { return !call.is_send; });
      lock.lock();
      if (messages_.empty()) return;
    }
    const Milliseconds limit = messages_.empty() ? Milliseconds(60'000) : kNap;
    const bool dozes = waits_are_prompt_.exchange(false) && waited_for_.empty() && !closing_;
    dozing_ = dozes;
    lock.unlock();
    if (dozes) {
      driver.unlock();
      doze();
    } else {
      messenger_.sleep(*queue_, limit);
    }
  }
}

void PointToPoint::doze() {
  std::vector descriptors = {queue_->bell.to_poll()};
  wait_for_any(descriptors, kDoze);
  if (descriptors.front().revents != 0) queue_->bell.silence();
  dozing_ = false;
}

std::uint64_t PointToPoint::drive() {
  const std::uint64_t events = messenger_.drive(*queue_, just_ended_);
  ended_.insert(ended_.end(), just_ended_.begin(), just_ended_.end());
  return events;
}

void PointToPoint::finish_ended() {
  for (Transfer* transfer : std::exchange(ended_, {})) {
    const auto& pending = static_cast<const Pending&>(*transfer);
    std::unique_lock lock(mutex_);
    const auto removed = remove(pending.request->number);
    lock.unlock();
    pending.request->finish(outcome_of(pending));
  }
}

/// Returns whether there are any.
bool PointToPoint::time_the_sends() {
  bool any = false;
  for (auto& [number, pending] : messages_) {
    if (pending.is_send) start_clock(number, pending);
    any = any || pending.is_send;
  }
  return any;
}

void PointToPoint::cancel(const Error& error, const std::function<bool(const MessageCall&)>& is_meant) {
  std::vector<Messages::node_type> cancelled;
  std::unique_lock lock(mutex_);
  for (auto next = messages_.begin(); next != messages_.end();) {
    auto& [number, pending] = *next++;
    if (is_meant(pending.call) && messenger_.cancel(pending)) cancelled.push_back(remove(number));
  }
  lock.unlock();
  for (const Messages::node_type& removed : cancelled) removed.mapped().request->finish({copy_of(error)});
}

void PointToPoint::watch_peers() {
  messenger_.survey(*queue_, survey_);
  const Instant now = Clock::now();
  std::map<int, Stall> stalls;
  for (const auto& [peer, last_event, broken] : survey_) {
    const int member = member_of(peer);
    const auto before = stalls_.find(member);
    const bool stalled = before != stalls_.end() && before->second.last_event == last_event;
    stalls[member] = {last_event, stalled ? before->second.since : now};
    if (broken) health_.monitor().suspect(peer);
  }
  stalls_.swap(stalls);
  for (const auto& [member, stall] : stalls_) health_.check({0, member, stall.since, now});

  if (health_.members().permissive) {
    for (const auto& entry : stalls_) {
      if (const auto error = health_.lost_peer({0, entry.first, entry.second.since, now}))
        cancel(*error, [&](const MessageCall& call) { return call.member == entry.first; });
    }
    return;
  }
  if (!health_.has_halted_members()) return;
  const std::lock_guard lock(mutex_);
  for (const std::uint64_t number : waited_for_) {
    const Pending& pending = messages_.at(number);
    if (const auto stall = stalls_.find(pending.call.member); stall != stalls_.end())
      health_.check({0, stall->first, std::max(stall->second.since, pending.issued), now, pending.issued});
  }
}

void PointToPoint::watch_clocks() {
  std::unique_lock lock(mutex_);
  if (!waited_for_.empty()) health_.note_wait_since(messages_.at(*waited_for_.begin()).issued);
  while (!alarms_.empty() && alarms_.begin()->first < Clock::now()) {
    const std::uint64_t number = alarms_.begin()->second;
    Pending& pending = messages_.at(number);
    const MessageCall& call = pending.call;
    if (std::exchange(pending.warned, true)) {
      auto findings = health_.investigate();
      if (!findings) return;
      const Members& members = health_.members();
      std::optional<int> peer;
      // This rank's own wait does not show if it is on a future, and would then seem to be the end of a chain.
      if (call.member != Situation::kAnyone) peer = findings->waits[members.my_name()] = members.names[call.member];
      throw health_.fail(blame_message(call.timeout, peer, call.is_send, describe(call), findings->waits));
    }
    alarms_.erase(alarms_.begin());
    pending.alarm = pending.timed_since.value_or(pending.issued) + call.timeout;
    alarms_.emplace(pending.alarm, number);
    lock.unlock();
    health_.settings().warn(describe(call) + " is still waiting, and gives up after " + seconds_text(call.timeout));
    lock.lock();
  }
}

/// In a catch block. Anything but the group's own error is this rank's fault, and fails the group.
Error PointToPoint::current_failure() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::exception& error) {
    const int name = health_.members().my_name();
    return health_.fail({ErrorKind::System, rank_text(name) + " failed in a send or receive: " + error.what(), {name}});
  }
}

int PointToPoint::member_of(int peer) const {
  const std::vector<int>& ranks = health_.members().ranks;
  if (peer == Transfer::kAnyPeer) return Situation::kAnyone;
  return static_cast<int>(std::ranges::find(ranks, peer) - ranks.begin());
}

Outcome PointToPoint::outcome_of(const Pending& pending) {
  const Members& members = health_.members();
  const Transfer& transfer = pending;
  if (transfer.is_send) return {};
  const int sender = member_of(transfer.peer);
  if (transfer.state == Transfer::State::Done) return {.source = sender};
  std::vector<int> culprits = {members.names[std::min(sender, members.me)]};
  if (sender != members.me) culprits.push_back(members.names[std::max(sender, members.me)]);
  return {health_.fail({ErrorKind::Mismatch,
                        "mismatch in the message with tag " + std::to_string(pending.call.tag) + ": " +
                            ranks_text(culprits) + " made different calls\n  " + rank_text(members.names[sender]) +
                            ": send(" + contents_text(transfer.theirs) + ")\n  " + rank_text(members.my_name()) +
                            ": receive(" + contents_text(transfer.envelope) + ")",
                        culprits})};
}

std::string PointToPoint::describe(const MessageCall& call) const {
  const Members& members = health_.members();
  const std::string peer = call.member == Situation::kAnyone ? "anyone" : rank_text(members.names[call.member]);
  const Envelope envelope{.check = static_cast<std::uint64_t>(call.type), .bytes = call.data.bytes};
  return rank_text(members.my_name()) + (call.is_send ? "'s send to " : "'s receive from ") + peer + " (" +
         contents_text(envelope) + ", tag=" + std::to_string(call.tag) +
         (call.label.empty() ? "" : ", label=\"" + call.label + '"') + ")";
}

void PointToPoint::close() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
    if (queue_) queue_->bell.ring();
  }
  thread_.finish();
}

}  // namespace shoal::comm
