#include "comm/net/messenger.hpp"

#include <algorithm>
#include <cerrno>
#include <utility>

namespace shoal::comm {

Messenger::~Messenger() {
  for (auto& [peer, link] : links_) link.drain();
}

void Messenger::adopt(int peer, Purpose purpose, Descriptor socket) {
  const std::lock_guard lock(mutex_);
  if (purpose == Purpose::Replies) {
    links_[peer].add_reply_socket(std::move(socket));
  } else {
    links_[peer].add_socket(std::move(socket));
  }
  for (const CompletionQueue* sleeper : sleepers_) sleeper->bell.ring();
}

template <class Visit>
void Messenger::for_each_link(const CompletionQueue& queue, int peer, Visit visit) {
  for (const int each : peer == Transfer::kAnyPeer ? queue.candidates : std::span<const int>(&peer, 1)) {
    if (each != roster_.rank) visit(each, links_[each]);
  }
}

bool Messenger::post(Transfer& transfer, CompletionQueue& queue) {
  const std::lock_guard lock(mutex_);
  const int peer = transfer.peer;
  transfer.join(queue);
  if (!transfer.is_send) {
    mailroom_.post(transfer);
  } else if (peer == roster_.rank) {
    send_to_self(transfer);
  } else {
    links_[peer].queue(transfer);
  }
  // Both ends of a collective's message know of it, so the lower rank alone dials and they share one socket.
  const bool dials = transfer.envelope.tag == kCollectiveTag ? peer > roster_.rank : transfer.is_send;
  for_each_link(queue, peer, [&](int each, DataLink& link) {
    if (dials) link.want_socket();
    if (transfer.pending()) serve(each, link);
  });
  send_replies();
  if (transfer.pending()) return false;
  queue.ended.erase(std::find(queue.ended.rbegin(), queue.ended.rend(), &transfer).base() - 1);
  return true;
}

void Messenger::send_to_self(Transfer& send) {
  const auto deliver = [&](const void* data, std::size_t size) {
    for (std::span bytes(static_cast<const std::byte*>(data), size); !bytes.empty();)
      mailroom_.feed(roster_.rank, bytes);
  };
  do {
    const auto bytes = std::min<std::uint64_t>(send.envelope.bytes - send.moved, FrameHeader::kMaxBytes);
    const FrameHeader header{send.envelope, send.moved, static_cast<std::uint32_t>(bytes)};
    deliver(&header, sizeof header);
    send.cursor.walk(bytes, [&](const Extent& extent) { deliver(extent.data, extent.bytes); });
    send.advance(bytes);
  } while (send.moved < send.envelope.bytes);
  send.end(Transfer::State::Done);
}

bool Messenger::cancel(Transfer& transfer) {
  const std::lock_guard lock(mutex_);
  if (!transfer.pending()) return false;
  if (!transfer.traffic) return true;
  if (transfer.is_send) {
    links_[transfer.peer].withdraw(transfer);
  } else {
    mailroom_.withdraw(transfer);
  }
  --std::exchange(transfer.traffic, nullptr)->pending;
  return true;
}

void Messenger::forget(std::uint64_t context) {
  const std::lock_guard lock(mutex_);
  mailroom_.forget(context);
}

void Messenger::serve(int peer, DataLink& link) {
  if (link.needs_socket()) {
    if (Descriptor socket = roster_.dial(peer)) {
      link.add_socket(std::move(socket), roster_.hello(peer, Purpose::Data));
    } else if (errno != EAGAIN) {
      link.mark_refused();
    }
  }
  link.write();
  link.read(peer, mailroom_);
}

// Any thread that passes by sends them, since the receive that caused a reply may have ended.
void Messenger::send_replies() {
  for (const auto& [peer, reply] : mailroom_.take_replies()) {
    reply_writers_[peer].add(reply);
    unsent_replies_.insert(peer);
  }
  std::erase_if(unsent_replies_, [this](int peer) {
    ReplyWriter& writer = reply_writers_[peer];
    if (!writer.needs_socket()) return writer.flush();
    if (Descriptor socket = roster_.dial(peer)) {
      writer.attach(std::move(socket), roster_.hello(peer, Purpose::Replies));
    } else if (errno != EAGAIN) {
      writer.give_up();
    }
    return writer.flush();
  });
}

std::uint64_t Messenger::drive(CompletionQueue& queue, std::vector<Transfer*>& ended) {
  const std::lock_guard lock(mutex_);
  // What has ended is reported first, so that it still is if the system keeps refusing what follows.
  if (queue.ended.empty()) {
    const std::vector<int> ready = std::exchange(queue.ready, {});
    for (const int peer : ready) serve(peer, links_[peer]);
    for (const auto& [peer, traffic] : queue.peers) {
      if (!ready.empty()) break;
      if (traffic.pending > 0) for_each_link(queue, peer, [this](int each, DataLink& link) { serve(each, link); });
    }
    send_replies();
  }
  std::erase_if(queue.peers, [](const auto& entry) { return entry.second.pending == 0; });
  ended.clear();
  ended.swap(queue.ended);
  return queue.events;
}

void Messenger::sleep(CompletionQueue& queue, Milliseconds limit) {
  std::vector descriptors = {queue.bell.to_poll()};
  std::unique_lock lock(mutex_);
  if (!queue.ended.empty()) return;
  std::vector<int> peers(1);  // Whose each descriptor is.
  for (const auto& entry : queue.peers) {
    for_each_link(queue, entry.first, [&](int peer, const DataLink& link) {
      link.append_to(descriptors, mailroom_.wants(peer));
      peers.resize(descriptors.size(), peer);
    });
  }
  for (const int peer : unsent_replies_) descriptors.push_back(reply_writers_[peer].to_poll());
  queue.asleep = true;
  sleepers_.push_back(&queue);
  lock.unlock();
  wait_for_any(descriptors, limit);
  lock.lock();
  queue.asleep = false;
  std::erase(sleepers_, &queue);
  queue.ready.clear();
  if (descriptors.front().revents != 0) return queue.bell.silence();
  for (std::size_t index = 1; index < peers.size(); ++index) {
    if (descriptors[index].revents != 0) queue.ready.push_back(peers[index]);
  }
}

void Messenger::survey(const CompletionQueue& queue, std::vector<Progress>& peers) {
  const std::lock_guard lock(mutex_);
  peers.clear();
  for (const auto& [peer, traffic] : queue.peers) {
    const bool remote = peer != Transfer::kAnyPeer && peer != roster_.rank;
    if (traffic.pending > 0) peers.push_back({peer, traffic.last_event, remote && links_[peer].is_broken()});
  }
}

int Messenger::connections() {
  const std::lock_guard lock(mutex_);
  int count = 0;
  for (const auto& [peer, link] : links_) count += link.open_sockets();
  return count;
}

}  // namespace shoal::comm
