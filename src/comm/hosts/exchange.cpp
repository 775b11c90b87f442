#include "comm/hosts/exchange.hpp"

#include <algorithm>
#include <memory>
#include <span>
#include <utility>

namespace shoal::comm {

void Exchanger::swap(Watch& watch, int member, const ByteStream* out, const ByteStream* in) {
  const Flight flight(*this);
  Batch& batch = batches_.front();
  if (out) batch.send_to(member).add(*out);
  if (in) batch.receive_from(member).add(*in);
  start(watch, batch, true);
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
  batch.streams_.clear();
  batch.started_ = 0;
}

void Exchanger::start(Watch& watch, Batch& batch, bool empty_legs_too) {
  const Members& members = watch.health().members();
  if (batch.legs_.size() < batch.addresses_.size()) batch.legs_ = std::vector<Batch::Leg>(batch.addresses_.size());
  for (int index = 0; index < batch.streams_.size(); ++index) {
    if (batch.streams_.bytes(index) == 0 && !empty_legs_too) continue;
    Batch::Leg& leg = *std::construct_at(&batch.legs_[batch.started_++]);
    leg.member = batch.addresses_[index].member;
    leg.is_send = batch.addresses_[index].is_send;
    leg.peer = members.ranks[leg.member];
    leg.envelope = {members.context, kCollectiveTag, watch.digest(), batch.streams_.bytes(index)};
    leg.cursor = Cursor(batch.streams_[index]);
    leg.reported = messenger_.post(leg, queue_);
    if (leg.reported && leg.state == Transfer::State::Mismatched) watch.report_mismatch(leg.member);
  }
}

void Exchanger::finish(Watch& watch, Batch& batch) {
  Backoff backoff(watch, Backoff::kForSockets);
  std::uint64_t events = 0;
  // Another thread may end a leg at any time, but the queue holds on to it until a drive has reported that.
  for (auto left = std::span(batch.legs_).first(batch.started_); !left.empty();) {
    if (left.front().reported) {
      left = left.subspan(1);
      continue;
    }
    watch.health().throw_if_failed();
    const std::uint64_t before = std::exchange(events, messenger_.drive(queue_, ended_));
    for (Transfer* transfer : ended_) {
      auto& leg = static_cast<Batch::Leg&>(*transfer);
      leg.reported = true;
      if (leg.state == Transfer::State::Mismatched) watch.report_mismatch(leg.member);
    }
    if (left.front().reported) continue;
    if (events != before || !ended_.empty()) {
      backoff.reset();
      watch.check_while_moving(left.front().member);
    } else if (!backoff.linger()) {
      messenger_.survey(queue_, survey_);
      for (const Messenger::Progress& peer : survey_) {
        if (peer.broken) watch.health().monitor().suspect(peer.peer);
      }
      watch.check(left.front().member, backoff.since());
      messenger_.sleep(queue_, kNap);
    }
  }
  clear(batch);
}

}  // namespace shoal::comm
