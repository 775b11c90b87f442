#include "comm/hosts/exchange.hpp"

#include <algorithm>
#include <memory>
#include <optional>
#include <span>
#include <utility>

namespace shoal::comm {

void Exchanger::swap(Watch& watch, int member, const ExtentList* out, const ExtentList* in) {
  const Flight flight(*this);
  Batch& batch = batches_.front();
  batch.witnesses_ = true;
  if (out) batch.send_to(member).add(*out);
  if (in) batch.receive_from(member).add(*in);
  start(watch, batch);
  finish(watch, batch);
}

Exchanger::Flight::~Flight() {
  for (Batch& batch : exchanger_.batches_) {
    for (Batch::Leg& leg : std::span(batch.legs_).first(batch.started_)) exchanger_.messenger_.cancel(leg);
    clear(batch);
  }
}

void Exchanger::clear(Batch& batch) {
  batch.addresses_.clear();
  batch.lists_.clear();
  batch.started_ = 0;
  batch.witnesses_ = false;
}

void Exchanger::report(Watch& watch, const Batch& batch, Batch::Leg& leg) {
  leg.reported = true;
  if (leg.state == Transfer::State::Mismatched) watch.report_mismatch(leg.member);
  if (batch.witnesses_ && !leg.is_send) watch.health().history().note_message_from(leg.member);
}

void Exchanger::drop_empty_legs(Batch& batch) {
  std::erase_if(batch.addresses_, [&](const Batch::Address& leg) { return batch.lists_.bytes(leg.list) == 0; });
}

// A rank that only sends, like the root of a reduce, would fill its sockets with all its windows at once. Its link
// would then serve some peers long before others, and the call moves at the pace of the last. An empty message in the
// other direction keeps it a few ticks from each.
void Exchanger::answer_one_way_legs(Batch& batch) {
  directions_.clear();
  for (const Batch::Address& leg : batch.addresses_) directions_.emplace_back(leg.member, leg.is_send);
  std::ranges::sort(directions_);
  directions_.erase(std::unique(directions_.begin(), directions_.end()), directions_.end());
  for (const auto& [member, is_send] : directions_) {
    if (!std::ranges::binary_search(directions_, std::pair(member, !is_send))) batch.open(!is_send, member);
  }
}

void Exchanger::start(Watch& watch, Batch& batch) {
  const Members& members = watch.health().members();
  if (batch.legs_.size() < batch.addresses_.size()) batch.legs_ = std::vector<Batch::Leg>(batch.addresses_.size());
  for (const auto& [is_send, member, list] : batch.addresses_) {
    Batch::Leg& leg = *std::construct_at(&batch.legs_[batch.started_++]);
    leg.member = member;
    leg.is_send = is_send;
    leg.peer = members.ranks[member];
    leg.envelope = {members.context, kCollectiveTag, watch.digest(), batch.lists_.bytes(list)};
    leg.cursor = Cursor(batch.lists_[list]);
    if (messenger_.post(leg, queue_)) report(watch, batch, leg);
  }
}

void Exchanger::finish(Watch& watch, Batch& batch) {
  Backoff backoff(watch, Backoff::kForSockets);
  // Trying a socket again and again answers sooner than sleeping on it, but many sockets are cheaper to poll.
  constexpr std::size_t kMostLegsToTry = 4;
  const bool tries_sockets = batch.started_ <= kMostLegsToTry;
  std::optional<Instant> stalled_since;
  std::uint64_t events = 0;
  // Another thread may end a leg at any time, but the queue holds on to it until a drive has reported that.
  for (auto left = std::span(batch.legs_).first(batch.started_); !left.empty();) {
    if (left.front().reported) {
      left = left.subspan(1);
      continue;
    }
    watch.health().throw_if_failed();
    const std::uint64_t before = std::exchange(events, messenger_.drive(queue_, ended_));
    for (Transfer* transfer : ended_) report(watch, batch, static_cast<Batch::Leg&>(*transfer));
    if (left.front().reported) continue;
    const bool moved = events != before || !ended_.empty();
    if (moved) {
      backoff.reset();
      stalled_since.reset();
      watch.check_while_moving(left.front().member);
    }
    if (tries_sockets && (moved || backoff.linger())) continue;
    if (!moved) {
      messenger_.survey(queue_, survey_);
      for (const Messenger::Progress& peer : survey_) {
        if (peer.broken) watch.health().monitor().suspect(peer.peer);
      }
      if (!stalled_since) stalled_since = Clock::now();
      watch.check(left.front().member, *stalled_since);
    }
    messenger_.sleep(queue_, kNap);
  }
  clear(batch);
}

}  // namespace shoal::comm
