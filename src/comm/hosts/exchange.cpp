#include "comm/hosts/exchange.hpp"

#include <algorithm>
#include <memory>
#include <utility>

namespace shoal::comm {

void Exchanger::exchange(Watch& watch, std::span<const Leg> legs) {
  const Members& members = watch.health().members();
  if (transfers_.size() < legs.size()) transfers_ = std::vector<Transfer>(legs.size());
  pending_.clear();
  try {
    for (const Leg& leg : legs) {
      Transfer& transfer = *std::construct_at(&transfers_[pending_.size()]);
      transfer.is_send = leg.is_send;
      transfer.peer = members.ranks[leg.member];
      transfer.envelope = {members.context, kCollectiveTag, watch.digest(), bytes_in(leg.stream)};
      transfer.cursor = Cursor(leg.stream);
      transfer.sleeper = &sleeper_;
      pending_.push_back(&transfer);
      messenger_.post(transfer);
    }
    complete(watch, legs);
  } catch (...) {
    for (Transfer* transfer : pending_) messenger_.cancel(*transfer);
    throw;
  }
}

void Exchanger::complete(Watch& watch, std::span<const Leg> legs) {
  const auto member_of = [&](const Transfer* transfer) { return legs[transfer - transfers_.data()].member; };
  Backoff backoff(watch, Backoff::kForSockets);
  std::uint64_t moved = 0;
  while (!pending_.empty()) {
    watch.health().throw_if_failed();
    const std::uint64_t before = std::exchange(moved, messenger_.drive(pending_));
    const Transfer* mismatched = nullptr;
    std::erase_if(pending_, [&](const Transfer* transfer) {
      if (transfer->pending()) return false;
      if (transfer->state == Transfer::State::Mismatched) mismatched = transfer;
      return true;
    });
    if (mismatched) watch.report_mismatch(member_of(mismatched));
    if (pending_.empty()) return;
    if (moved != before) {
      backoff.reset();
      watch.check_while_moving(member_of(pending_.back()));
    } else if (!backoff.linger()) {
      for (const Transfer* transfer : pending_) {
        if (const auto peer = messenger_.broken_peer(*transfer)) watch.health().monitor().suspect(*peer);
      }
      watch.check(member_of(pending_.back()), backoff.since());
      messenger_.sleep(pending_, sleeper_, kNap);
    }
  }
}

}  // namespace shoal::comm
