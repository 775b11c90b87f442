#include "comm/net/mailroom.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

namespace shoal::comm {
namespace {

bool same_address(const Envelope& a, const Envelope& b) { return a.context == b.context && a.tag == b.tag; }

/// Pairs a receive with a message. Returns false, having ended the receive, if the two disagree.
bool pair_up(Transfer& receive, int peer, const Envelope& envelope) {
  receive.peer = peer;
  receive.theirs = envelope;
  if (envelope.check == receive.envelope.check && envelope.bytes == receive.envelope.bytes) return true;
  receive.end(Transfer::State::Mismatched);
  return false;
}

}  // namespace

void Mailroom::post(Transfer& receive) {
  const bool from_any = receive.peer == Transfer::kAnyPeer;
  int sender = -1;
  std::list<Kept>::iterator oldest;
  for (const int peer : from_any ? receive.candidates : std::span<const int>(&receive.peer, 1)) {
    std::list<Kept>& kept = boxes_[peer].kept;
    const auto found =
        std::ranges::find_if(kept, [&](const Kept& k) { return same_address(k.envelope, receive.envelope); });
    if (found == kept.end() || (sender >= 0 && oldest->serial < found->serial)) continue;
    sender = peer;
    oldest = found;
  }
  if (sender >= 0) {
    claim(sender, oldest, receive);
    return;
  }
  receive.serial = ++serial_;
  (from_any ? receives_from_any_ : boxes_[receive.peer].receives).push_back(&receive);
}

void Mailroom::claim(int peer, std::list<Kept>::iterator kept, Transfer& receive) {
  Box& box = boxes_[peer];
  const bool still_arriving = box.keeping == &*kept;
  if (still_arriving) box.keeping = nullptr;
  if (pair_up(receive, peer, kept->envelope)) {
    kernels_.unpack(receive.cursor, kept->bytes.data(), kept->bytes.size());
    if (still_arriving) {
      box.target = &receive;
    } else {
      receive.end(Transfer::State::Done);
    }
  }
  box.kept.erase(kept);
}

void Mailroom::withdraw(Transfer& receive) {
  if (receive.peer == Transfer::kAnyPeer) {
    receives_from_any_.remove(&receive);
    return;
  }
  Box& box = boxes_[receive.peer];
  box.receives.remove(&receive);
  if (box.target == &receive) box.target = nullptr;
}

void Mailroom::forget(std::uint64_t context) {
  forgotten_.add(context);
  for (auto& [peer, box] : boxes_) {
    if (box.keeping && box.keeping->envelope.context == context) box.keeping = nullptr;
    box.kept.remove_if([&](const Kept& kept) { return kept.envelope.context == context; });
  }
}

bool Mailroom::wants(int peer) {
  const Box& box = boxes_[peer];
  return box.target || !box.receives.empty() || !receives_from_any_.empty();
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
  if (box.keeping) box.keeping->bytes.insert(box.keeping->bytes.end(), payload.begin(), payload.end());
  advance(box, payload.size());
  return true;
}

bool Mailroom::begin_frame(int peer, Box& box) {
  const FrameHeader& frame = box.frame;
  const std::uint64_t left = frame.offset == 0 ? frame.envelope.bytes : box.message_left;
  if (frame.bytes > FrameHeader::kMaxBytes || frame.bytes > left || frame.offset != frame.envelope.bytes - left)
    return false;
  if (frame.offset == 0) begin_message(peer, box);
  box.frame_left = frame.bytes;
  return true;
}

void Mailroom::begin_message(int peer, Box& box) {
  // What an abandoned message had filled stays pending, until the failure of its group cancels it.
  box.target = nullptr;
  if (std::exchange(box.keeping, nullptr)) box.kept.pop_back();
  const Envelope& envelope = box.frame.envelope;
  box.message_left = envelope.bytes;

  Transfer* oldest = nullptr;
  for (const std::list<Transfer*>* receives : {&box.receives, &receives_from_any_}) {
    const auto found =
        std::ranges::find_if(*receives, [&](const Transfer* t) { return same_address(t->envelope, envelope); });
    if (found != receives->end() && (!oldest || (*found)->serial < oldest->serial)) oldest = *found;
  }
  if (!oldest) {
    if (!forgotten_.contains(envelope.context)) box.keeping = &box.kept.emplace_back(Kept{envelope, ++serial_, {}});
    return;
  }
  withdraw(*oldest);
  if (pair_up(*oldest, peer, envelope)) box.target = oldest;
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
  if (box.target) box.target->moved += bytes;
  if (box.message_left > 0) return;
  box.keeping = nullptr;
  if (Transfer* done = std::exchange(box.target, nullptr)) done->end(Transfer::State::Done);
}

}  // namespace shoal::comm
