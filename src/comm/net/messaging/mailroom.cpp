#include "comm/net/messaging/mailroom.hpp"

#include <algorithm>
#include <cstring>
#include <limits>

namespace shoal::comm {
namespace {

/// Pairs a receive with a message. Returns false, having ended the receive, if the two disagree.
bool pair_up(Transfer& receive, int peer, const Envelope& envelope) {
  receive.peer = peer;
  receive.theirs = envelope;
  if (envelope.check == receive.envelope.check && envelope.bytes == receive.envelope.bytes) return true;
  if (receive.takes_any_that_fits && envelope.bytes <= receive.envelope.bytes) return true;
  receive.end(Transfer::State::Mismatched);
  return false;
}

/// The first entry with the envelope's context and tag, and with `peer` or a higher one.
template <class Map>
auto first_from(Map& map, const Envelope& envelope, int peer) {
  const auto found = map.lower_bound({envelope.context, envelope.tag, peer});
  const bool fits = found != map.end() && found->first.context == envelope.context && found->first.tag == envelope.tag;
  return fits ? found : map.end();
}

}  // namespace

void Mailroom::post(Transfer& receive) {
  if (const auto kept = oldest_message_for(receive); kept != kept_.end()) {
    claim(kept, receive);
    return;
  }
  receive.serial = ++serial_;
  receives_.emplace(Place{receive.envelope.context, receive.envelope.tag, receive.peer, receive.serial}, &receive);
  ++(receive.peer == Transfer::kAnyPeer ? receives_from_any_ : boxes_[receive.peer].receives);
}

Mailroom::Shelf::iterator Mailroom::oldest_message_for(const Transfer& receive) {
  auto oldest = first_from(kept_, receive.envelope, receive.peer);
  if (receive.peer != Transfer::kAnyPeer)
    return oldest != kept_.end() && oldest->first.peer == receive.peer ? oldest : kept_.end();
  for (auto next = oldest; next != kept_.end(); next = first_from(kept_, receive.envelope, next->first.peer + 1)) {
    if (next->first.serial < oldest->first.serial) oldest = next;
  }
  return oldest;
}

Transfer* Mailroom::take_oldest_receive(int peer, const Envelope& envelope) {
  Transfer* oldest = nullptr;
  for (const int source : {peer, Transfer::kAnyPeer}) {
    const auto found = first_from(receives_, envelope, source);
    if (found == receives_.end() || found->first.peer != source) continue;
    if (!oldest || found->first.serial < oldest->serial) oldest = found->second;
  }
  if (oldest) unlist(*oldest);
  return oldest;
}

void Mailroom::unlist(const Transfer& receive) {
  if (receives_.erase({receive.envelope.context, receive.envelope.tag, receive.peer, receive.serial}) > 0)
    --(receive.peer == Transfer::kAnyPeer ? receives_from_any_ : boxes_[receive.peer].receives);
}

void Mailroom::claim(Shelf::iterator kept, Transfer& receive) {
  const int peer = kept->first.peer;
  const Kept& message = kept->second;
  if (pair_up(receive, peer, message.envelope)) {
    kernels_.unpack(receive.cursor, message.bytes.data(), message.bytes.size());
    if (message.ticket != 0) {
      accept(peer, message.ticket, receive);
    } else if (boxes_[peer].keeping == kept) {
      boxes_[peer].target = &receive;
    } else {
      receive.end(Transfer::State::Done);
    }
  }
  discard(kept);
}

void Mailroom::accept(int peer, std::uint64_t ticket, Transfer& receive) {
  Box& box = boxes_[peer];
  receive.ticket = ticket;
  box.accepted[ticket] = &receive;
  replies_.emplace_back(peer, Reply{ticket, std::exchange(box.owed, 0)});
}

Mailroom::Shelf::iterator Mailroom::discard(Shelf::iterator kept) {
  Box& box = boxes_[kept->first.peer];
  if (box.keeping == kept) box.keeping.reset();
  box.offered.erase(kept->second.ticket);
  refund(kept->first.peer, kept->second.charge);
  return kept_.erase(kept);
}

void Mailroom::refund(int peer, std::uint64_t charge) {
  Box& box = boxes_[peer];
  box.owed += charge;
  if (box.owed >= kAllowance / 4) replies_.emplace_back(peer, Reply{0, std::exchange(box.owed, 0)});
}

void Mailroom::withdraw(Transfer& receive) {
  unlist(receive);
  if (receive.peer == Transfer::kAnyPeer) return;
  Box& box = boxes_[receive.peer];
  box.accepted.erase(receive.ticket);
  if (box.target == &receive) box.target = nullptr;
}

void Mailroom::forget(std::uint64_t context) {
  forgotten_.add(context);
  auto kept = kept_.lower_bound({context, std::numeric_limits<std::int64_t>::min(), Transfer::kAnyPeer});
  while (kept != kept_.end() && kept->first.context == context) kept = discard(kept);
}

bool Mailroom::wants(int peer) {
  const Box& box = boxes_[peer];
  return box.target || box.receives > 0 || !box.accepted.empty() || receives_from_any_ > 0;
}

bool Mailroom::feed(int peer, std::span<const std::byte>& bytes) {
  Box& box = boxes_[peer];
  if (box.frame_left == 0) {
    const std::size_t taken = std::min(bytes.size(), sizeof(FrameHeader) - box.header_filled);
    std::memcpy(reinterpret_cast<std::byte*>(&box.frame) + box.header_filled, bytes.data(), taken);
    bytes = bytes.subspan(taken);
    box.header_filled = (box.header_filled + taken) % sizeof(FrameHeader);
    if (taken == 0 || box.header_filled != 0) return true;
    if (!begin_frame(peer, box)) return false;
  }
  const auto payload = bytes.first(std::min(bytes.size(), box.frame_left));
  bytes = bytes.subspan(payload.size());
  if (box.target) kernels_.unpack(box.target->cursor, payload.data(), payload.size());
  if (box.keeping) {
    std::vector<std::byte>& kept = (*box.keeping)->second.bytes;
    kept.insert(kept.end(), payload.begin(), payload.end());
  }
  advance(box, payload.size());
  return true;
}

bool Mailroom::begin_frame(int peer, Box& box) {
  using Kind = FrameHeader::Kind;
  const FrameHeader& frame = box.frame;
  const std::uint64_t left = frame.offset == 0 ? frame.envelope.bytes : box.message_left;
  if (frame.bytes > FrameHeader::kMaxBytes || frame.bytes > left || frame.offset != frame.envelope.bytes - left)
    return false;
  const bool offers = frame.kind == Kind::Offer;
  const bool known_ticket = box.offered.contains(frame.ticket) || box.accepted.contains(frame.ticket);
  if (frame.kind > Kind::Offer || (frame.kind == Kind::Charged && frame.envelope.bytes > kAllowance) ||
      (offers && (frame.offset != 0 || frame.bytes != 0 || frame.ticket == 0 || known_ticket)))
    return false;
  box.frame_left = frame.bytes;
  if (frame.offset != 0) return true;

  // What an abandoned message had filled stays pending, until the failure of its group cancels it.
  box.target = nullptr;
  if (box.keeping) discard(*box.keeping);
  box.message_left = offers ? 0 : frame.envelope.bytes;
  const std::uint64_t charge = frame.kind == Kind::Charged ? charge_for(frame.envelope) : 0;
  if (offers || frame.ticket == 0) {
    begin_message(peer, box, charge);
    return true;
  }
  return begin_offered_payload(peer, box, charge);
}

void Mailroom::begin_message(int peer, Box& box, std::uint64_t charge) {
  const Envelope& envelope = box.frame.envelope;
  const std::uint64_t ticket = box.frame.ticket;
  Transfer* receive = take_oldest_receive(peer, envelope);
  if (!receive && !forgotten_.contains(envelope.context)) {
    const Place place{envelope.context, envelope.tag, peer, ++serial_};
    const auto kept = kept_.emplace(place, Kept{envelope, ticket, charge}).first;
    if (ticket != 0) {
      box.offered.emplace(ticket, kept);
    } else {
      box.keeping = kept;
    }
    return;
  }
  refund(peer, charge);
  if (!receive || !pair_up(*receive, peer, envelope)) return;
  if (ticket != 0) {
    accept(peer, ticket, *receive);
  } else {
    box.target = receive;
  }
}

bool Mailroom::begin_offered_payload(int peer, Box& box, std::uint64_t charge) {
  if (const auto offer = box.offered.extract(box.frame.ticket)) {
    Kept& kept = offer.mapped()->second;
    if (kept.envelope.bytes != box.message_left) return false;
    kept.ticket = 0;
    kept.charge = charge;
    box.keeping = offer.mapped();
    return true;
  }
  refund(peer, charge);
  if (const auto offer = box.accepted.extract(box.frame.ticket)) {
    if (offer.mapped()->theirs.bytes != box.message_left) return false;
    box.target = offer.mapped();
  }
  return true;
}

Mailroom::Window Mailroom::window(int peer) {
  const Box& box = boxes_[peer];
  return box.target ? Window{box.target->cursor, box.frame_left} : Window{};
}

void Mailroom::filled(int peer, std::size_t bytes) {
  Box& box = boxes_[peer];
  box.target->cursor.skip(bytes);
  advance(box, bytes);
}

void Mailroom::advance(Box& box, std::size_t bytes) {
  box.frame_left -= bytes;
  box.message_left -= bytes;
  if (box.frame_left == 0) box.stream = box.frame.next_stream;
  if (box.target) box.target->advance(bytes);
  if (box.message_left > 0) return;
  box.keeping.reset();
  if (Transfer* done = std::exchange(box.target, nullptr)) done->end(Transfer::State::Done);
}

}  // namespace shoal::comm
