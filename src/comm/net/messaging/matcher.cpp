#include "comm/net/messaging/matcher.hpp"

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

void Matcher::post(Transfer& receive) {
  if (const auto kept = oldest_message_for(receive); kept != unexpected_.end()) {
    match_unexpected(kept, receive);
    return;
  }
  receive.serial = ++serial_;
  posted_.emplace(MatchKey{receive.envelope.context, receive.envelope.tag, receive.peer, receive.serial}, &receive);
  ++(receive.peer == Transfer::kAnyPeer ? receives_from_any_ : senders_[receive.peer].receives);
}

Matcher::UnexpectedQueue::iterator Matcher::oldest_message_for(const Transfer& receive) {
  auto oldest = first_from(unexpected_, receive.envelope, receive.peer);
  if (receive.peer != Transfer::kAnyPeer)
    return oldest != unexpected_.end() && oldest->first.peer == receive.peer ? oldest : unexpected_.end();
  for (auto next = oldest; next != unexpected_.end();
       next = first_from(unexpected_, receive.envelope, next->first.peer + 1)) {
    if (next->first.serial < oldest->first.serial) oldest = next;
  }
  return oldest;
}

Transfer* Matcher::take_oldest_receive(int peer, const Envelope& envelope) {
  Transfer* oldest = nullptr;
  for (const int source : {peer, Transfer::kAnyPeer}) {
    const auto found = first_from(posted_, envelope, source);
    if (found == posted_.end() || found->first.peer != source) continue;
    if (!oldest || found->first.serial < oldest->serial) oldest = found->second;
  }
  if (oldest) remove_posted(*oldest);
  return oldest;
}

void Matcher::remove_posted(const Transfer& receive) {
  if (posted_.erase({receive.envelope.context, receive.envelope.tag, receive.peer, receive.serial}) > 0)
    --(receive.peer == Transfer::kAnyPeer ? receives_from_any_ : senders_[receive.peer].receives);
}

void Matcher::match_unexpected(UnexpectedQueue::iterator kept, Transfer& receive) {
  const int peer = kept->first.peer;
  const Unexpected& message = kept->second;
  if (pair_up(receive, peer, message.envelope)) {
    kernels_.unpack(receive.cursor, message.bytes.data(), message.bytes.size());
    if (message.rendezvous != 0) {
      clear_to_send(peer, message.rendezvous, receive);
    } else if (senders_[peer].keeping == kept) {
      senders_[peer].target = &receive;
    } else {
      receive.end(Transfer::State::Done);
    }
  }
  discard(kept);
}

void Matcher::clear_to_send(int peer, std::uint64_t rendezvous, Transfer& receive) {
  Sender& sender = senders_[peer];
  receive.rendezvous = rendezvous;
  sender.cleared[rendezvous] = &receive;
  replies_.emplace_back(peer, Reply{rendezvous, std::exchange(sender.credits_owed, 0)});
}

Matcher::UnexpectedQueue::iterator Matcher::discard(UnexpectedQueue::iterator kept) {
  Sender& sender = senders_[kept->first.peer];
  if (sender.keeping == kept) sender.keeping.reset();
  sender.requested.erase(kept->second.rendezvous);
  return_credits(kept->first.peer, kept->second.credits);
  return unexpected_.erase(kept);
}

void Matcher::return_credits(int peer, std::uint64_t credits) {
  Sender& sender = senders_[peer];
  sender.credits_owed += credits;
  if (sender.credits_owed >= kCredits / 4) replies_.emplace_back(peer, Reply{0, std::exchange(sender.credits_owed, 0)});
}

void Matcher::withdraw(Transfer& receive) {
  remove_posted(receive);
  if (receive.peer == Transfer::kAnyPeer) return;
  Sender& sender = senders_[receive.peer];
  sender.cleared.erase(receive.rendezvous);
  if (sender.target == &receive) sender.target = nullptr;
}

void Matcher::forget(std::uint64_t context) {
  forgotten_.add(context);
  auto kept = unexpected_.lower_bound({context, std::numeric_limits<std::int64_t>::min(), Transfer::kAnyPeer});
  while (kept != unexpected_.end() && kept->first.context == context) kept = discard(kept);
}

bool Matcher::wants(int peer) {
  const Sender& sender = senders_[peer];
  return sender.target || sender.receives > 0 || !sender.cleared.empty() || receives_from_any_ > 0;
}

bool Matcher::feed(int peer, std::span<const std::byte>& bytes) {
  Sender& sender = senders_[peer];
  if (sender.frame_left == 0) {
    const std::size_t taken = std::min(bytes.size(), sizeof(FrameHeader) - sender.header_filled);
    std::memcpy(reinterpret_cast<std::byte*>(&sender.frame) + sender.header_filled, bytes.data(), taken);
    bytes = bytes.subspan(taken);
    sender.header_filled = (sender.header_filled + taken) % sizeof(FrameHeader);
    if (taken == 0 || sender.header_filled != 0) return true;
    if (!begin_frame(peer, sender)) return false;
  }
  const auto payload = bytes.first(std::min(bytes.size(), sender.frame_left));
  bytes = bytes.subspan(payload.size());
  if (sender.target) kernels_.unpack(sender.target->cursor, payload.data(), payload.size());
  if (sender.keeping) {
    std::vector<std::byte>& kept = (*sender.keeping)->second.bytes;
    kept.insert(kept.end(), payload.begin(), payload.end());
  }
  advance(sender, payload.size());
  return true;
}

bool Matcher::begin_frame(int peer, Sender& sender) {
  using Kind = FrameHeader::Kind;
  const FrameHeader& frame = sender.frame;
  const std::uint64_t left = frame.offset == 0 ? frame.envelope.bytes : sender.message_left;
  if (frame.bytes > FrameHeader::kMaxBytes || frame.bytes > left || frame.offset != frame.envelope.bytes - left)
    return false;
  const bool is_request = frame.kind == Kind::RequestToSend;
  const bool known_rendezvous =
      sender.requested.contains(frame.rendezvous) || sender.cleared.contains(frame.rendezvous);
  if (frame.kind > Kind::RequestToSend || (frame.kind == Kind::Eager && frame.envelope.bytes > kCredits) ||
      (is_request && (frame.offset != 0 || frame.bytes != 0 || frame.rendezvous == 0 || known_rendezvous)))
    return false;
  sender.frame_left = frame.bytes;
  if (frame.offset != 0) return true;

  // What an abandoned message had filled stays pending, until the failure of its group cancels it.
  sender.target = nullptr;
  if (sender.keeping) discard(*sender.keeping);
  sender.message_left = is_request ? 0 : frame.envelope.bytes;
  const std::uint64_t credits = frame.kind == Kind::Eager ? credits_for(frame.envelope) : 0;
  if (is_request || frame.rendezvous == 0) {
    begin_message(peer, sender, credits);
    return true;
  }
  return begin_rendezvous_payload(peer, sender, credits);
}

void Matcher::begin_message(int peer, Sender& sender, std::uint64_t credits) {
  const Envelope& envelope = sender.frame.envelope;
  const std::uint64_t rendezvous = sender.frame.rendezvous;
  Transfer* receive = take_oldest_receive(peer, envelope);
  if (!receive && !forgotten_.contains(envelope.context)) {
    const MatchKey key{envelope.context, envelope.tag, peer, ++serial_};
    const auto kept = unexpected_.emplace(key, Unexpected{envelope, rendezvous, credits}).first;
    if (rendezvous != 0) {
      sender.requested.emplace(rendezvous, kept);
    } else {
      sender.keeping = kept;
    }
    return;
  }
  return_credits(peer, credits);
  if (!receive || !pair_up(*receive, peer, envelope)) return;
  if (rendezvous != 0) {
    clear_to_send(peer, rendezvous, *receive);
  } else {
    sender.target = receive;
  }
}

bool Matcher::begin_rendezvous_payload(int peer, Sender& sender, std::uint64_t credits) {
  if (const auto request = sender.requested.extract(sender.frame.rendezvous)) {
    Unexpected& kept = request.mapped()->second;
    if (kept.envelope.bytes != sender.message_left) return false;
    kept.rendezvous = 0;
    kept.credits = credits;
    sender.keeping = request.mapped();
    return true;
  }
  return_credits(peer, credits);
  if (const auto request = sender.cleared.extract(sender.frame.rendezvous)) {
    if (request.mapped()->theirs.bytes != sender.message_left) return false;
    sender.target = request.mapped();
  }
  return true;
}

Matcher::Window Matcher::window(int peer) {
  const Sender& sender = senders_[peer];
  return sender.target ? Window{sender.target->cursor, sender.frame_left} : Window{};
}

void Matcher::filled(int peer, std::size_t bytes) {
  Sender& sender = senders_[peer];
  sender.target->cursor.skip(bytes);
  advance(sender, bytes);
}

void Matcher::advance(Sender& sender, std::size_t bytes) {
  sender.frame_left -= bytes;
  sender.message_left -= bytes;
  if (sender.frame_left == 0) sender.flow = sender.frame.next_flow;
  if (sender.target) sender.target->advance(bytes);
  if (sender.message_left > 0) return;
  sender.keeping.reset();
  if (Transfer* done = std::exchange(sender.target, nullptr)) done->end(Transfer::State::Done);
}

}  // namespace shoal::comm
