#include "comm/net/messenger.hpp"

#include <algorithm>
#include <cerrno>
#include <utility>

namespace shoal::comm {

Messenger::~Messenger() {
  for (auto& [peer, link] : links_) link.drain();
}

void Messenger::adopt(int peer, Descriptor socket) {
  const std::lock_guard lock(mutex_);
  links_[peer].add_socket(std::move(socket));
  for (const Sleeper* sleeper : sleepers_) sleeper->bell.ring();
}

void Messenger::post(Transfer& transfer) {
  const std::lock_guard lock(mutex_);
  if (!transfer.is_send) {
    mailroom_.post(transfer);
  } else if (transfer.peer == roster_.rank) {
    send_to_self(transfer);
  } else {
    links_[transfer.peer].queue(transfer);
  }
}

void Messenger::send_to_self(Transfer& send) {
  const auto deliver = [&](const void* data, std::size_t size) {
    for (std::span bytes(static_cast<const std::byte*>(data), size); !bytes.empty();)
      mailroom_.feed(roster_.rank, bytes);
  };
  do {
    const FrameHeader header{send.envelope, send.moved,
                             std::min(send.envelope.bytes - send.moved, FrameHeader::kMaxBytes)};
    deliver(&header, sizeof header);
    send.cursor.walk(header.bytes, [&](const Extent& extent) { deliver(extent.data, extent.bytes); });
    send.moved += header.bytes;
  } while (send.moved < send.envelope.bytes);
  send.end(Transfer::State::Done);
}

void Messenger::cancel(Transfer& transfer) {
  const std::lock_guard lock(mutex_);
  if (!transfer.pending()) return;
  if (transfer.is_send) {
    links_[transfer.peer].withdraw(transfer);
  } else {
    mailroom_.withdraw(transfer);
  }
}

void Messenger::forget(std::uint64_t context) {
  const std::lock_guard lock(mutex_);
  mailroom_.forget(context);
}

template <class Visit>
void Messenger::for_each_peer(Transfers transfers, Visit visit) {
  int previous = -1;
  for (const Transfer* transfer : transfers) {
    const int named = transfer->peer;
    for (const int peer : named == Transfer::kAnyPeer ? transfer->candidates : std::span(&named, 1)) {
      if (peer != roster_.rank && std::exchange(previous, peer) != peer) visit(peer, links_[peer]);
    }
  }
}

void Messenger::dial(int peer, DataLink& link) {
  if (!link.needs_socket()) return;
  if (Descriptor socket = roster_.dial(peer)) {
    link.add_socket(std::move(socket), roster_.hello(peer, Purpose::Data));
  } else if (errno != EAGAIN) {
    link.mark_refused();
  }
}

std::uint64_t Messenger::drive(Transfers transfers) {
  const std::lock_guard lock(mutex_);
  for (const Transfer* transfer : transfers) {
    if (transfer->peer == Transfer::kAnyPeer || transfer->peer == roster_.rank) continue;
    // Both ends of a collective's message know of it, so the lower rank alone dials and they share one socket.
    const bool dials = transfer->envelope.tag == kCollectiveTag ? transfer->peer > roster_.rank : transfer->is_send;
    if (dials) dial(transfer->peer, links_[transfer->peer]);
  }
  for_each_peer(transfers, [&](int peer, DataLink& link) {
    link.write();
    link.read(peer, mailroom_);
  });
  std::uint64_t moved = 0;
  for (const Transfer* transfer : transfers) moved += transfer->moved;
  return moved;
}

void Messenger::sleep(Transfers transfers, Sleeper& sleeper, Milliseconds limit) {
  std::vector descriptors = {sleeper.bell.to_poll()};
  std::unique_lock lock(mutex_);
  if (!std::ranges::all_of(transfers, &Transfer::pending)) return;
  for_each_peer(transfers, [&](int peer, const DataLink& link) { link.append_to(descriptors, mailroom_.wants(peer)); });
  sleeper.asleep = true;
  sleepers_.push_back(&sleeper);
  lock.unlock();
  wait_for_any(descriptors, limit);
  lock.lock();
  sleeper.asleep = false;
  std::erase(sleepers_, &sleeper);
  if (descriptors.front().revents != 0) sleeper.bell.silence();
}

std::optional<int> Messenger::broken_peer(const Transfer& transfer) {
  const std::lock_guard lock(mutex_);
  if (!transfer.pending() || transfer.peer == Transfer::kAnyPeer || transfer.peer == roster_.rank) return std::nullopt;
  return links_[transfer.peer].is_broken(transfer.is_send) ? std::optional(transfer.peer) : std::nullopt;
}

int Messenger::connections() {
  const std::lock_guard lock(mutex_);
  int count = 0;
  for (const auto& [peer, link] : links_) count += link.open_sockets();
  return count;
}

}  // namespace shoal::comm
