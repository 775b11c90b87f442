#include "comm/group/point_to_point.hpp"

#include <algorithm>
#include <array>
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

void PointToPoint::start(MessageCall call, std::shared_ptr<Request::State> request) {
  const Members& members = health_.members();
  std::unique_lock lock(mutex_);
  if (!sleeper_) sleeper_.emplace();
  if (!closing_) thread_.ensure_running("shoal-p2p", request->health, [this] { serve(); });
  lock.unlock();

  std::list<Pending> one(1);
  Pending& pending = one.front();
  pending.call = std::move(call);
  pending.request = std::move(request);
  pending.request->peer = pending.call.member;
  Transfer& transfer = pending.transfer;
  transfer.is_send = pending.call.is_send;
  if (pending.call.member != Situation::kAnyone) transfer.peer = members.ranks[pending.call.member];
  transfer.candidates = members.ranks;
  transfer.envelope = {members.context, pending.call.tag, static_cast<std::uint64_t>(pending.call.type),
                       pending.call.data.bytes};
  transfer.cursor = Cursor({&pending.call.data, 1});
  transfer.sleeper = &*sleeper_;
  const bool ended = settle(pending, [&] {
    health_.check({.peer = pending.call.member});
    messenger_.post(transfer);
    messenger_.drive(std::array{&transfer});
  });
  if (ended) return;
  lock.lock();
  handed_over_.splice(handed_over_.end(), one);
  sleeper_->bell.ring();
}

/// Runs `action`, then finishes the request if the transfer has ended or the action threw. Returns whether it did.
bool PointToPoint::settle(Pending& pending, const std::function<void()>& action) {
  Outcome outcome;
  try {
    if (pending.transfer.pending()) action();
    if (pending.transfer.pending()) return false;
    outcome = outcome_of(pending);
  } catch (const Error& error) {
    outcome.error = error;
  } catch (const std::exception& error) {
    const int name = health_.members().my_name();
    outcome.error =
        health_.fail({ErrorKind::System, rank_text(name) + " failed in a send or receive: " + error.what(), {name}});
  }
  messenger_.cancel(pending.transfer);
  pending.request->finish(std::move(outcome));
  return true;
}

void PointToPoint::serve() {
  std::list<Pending> active;
  std::vector<Transfer*> transfers;
  while (true) {
    std::unique_lock lock(mutex_);
    active.splice(active.end(), handed_over_);
    const bool closing = closing_;
    lock.unlock();
    if (closing && active.empty()) return;

    const std::size_t ended = active.remove_if([&](Pending& pending) {
      return settle(pending, [&] {
        const std::uint64_t moved = messenger_.drive(std::array{&pending.transfer});
        if (std::exchange(pending.moved, moved) != moved) pending.stalled_since = Clock::now();
        if (pending.transfer.pending()) watch_over(pending, closing);
      });
    });
    if (ended > 0) continue;
    transfers.clear();
    for (Pending& pending : active) transfers.push_back(&pending.transfer);
    messenger_.sleep(transfers, *sleeper_, active.empty() ? Milliseconds(60'000) : kNap);
  }
}

void PointToPoint::watch_over(Pending& pending, bool closing) {
  const Members& members = health_.members();
  const MessageCall& call = pending.call;
  if (closing && !call.is_send) throw Error(ErrorKind::Aborted, "the group was destroyed while a receive was pending");
  const Instant now = Clock::now();
  if (const auto peer = messenger_.broken_peer(pending.transfer)) health_.monitor().suspect(*peer);
  health_.check({0, call.member, pending.stalled_since, now});

  if (now - pending.started > warning_delay(call.timeout) && !std::exchange(pending.warned, true)) {
    health_.settings().warn(describe(call) + " is still waiting, and gives up after " + seconds_text(call.timeout));
  }
  if (now - pending.started <= call.timeout) return;
  if (const auto inquest = health_.inquest()) {
    const auto peer = call.member == Situation::kAnyone ? std::nullopt : std::optional(members.names[call.member]);
    throw health_.fail(blame_message(call.timeout, peer, call.is_send, describe(call), inquest->waits));
  }
}

Outcome PointToPoint::outcome_of(const Pending& pending) {
  const Members& members = health_.members();
  const Transfer& transfer = pending.transfer;
  if (transfer.is_send) return {};
  const auto sender = static_cast<int>(std::ranges::find(members.ranks, transfer.peer) - members.ranks.begin());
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
    if (sleeper_) sleeper_->bell.ring();
  }
  thread_.finish();
}

}  // namespace shoal::comm
