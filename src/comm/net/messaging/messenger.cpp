#include "comm/net/messaging/messenger.hpp"

#include <algorithm>
#include <utility>

#include "comm/net/wording.hpp"

namespace shoal::comm {

/// While it lives, only this thread uses the peer's connections. Waiting for it releases the lock.
class Messenger::Turn {
 public:
  Turn(Peer& peer, Lock& lock) : peer_(peer) {
    peer.turn_ended.wait(lock, [&peer, mine = peer.turns_asked++] { return peer.turns_ended == mine; });
  }
  ~Turn() {
    if (++peer_.turns_ended != peer_.turns_asked) peer_.turn_ended.notify_all();
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;

 private:
  Peer& peer_;
};

Messenger::~Messenger() {
  for (auto& [rank, peer] : peers_) peer.link.drain();
}

void Messenger::adopt(const Hello& hello, std::unique_ptr<Connection> connection) {
  Lock lock(mutex_);
  Peer& peer = peer_of(hello.from);
  const Turn turn(peer, lock);
  peer.link.adopt(hello, std::move(connection));
  for (const Watcher& watcher : std::exchange(peer.watchers, {})) watcher.queue->bell.ring();
}

template <class Visit>
void Messenger::for_each_peer(const CompletionQueue& queue, int peer, Visit visit) {
  for (const int each : peer == Transfer::kAnyPeer ? queue.candidates : std::span<const int>(&peer, 1)) {
    if (each != roster_.rank) visit(peer_of(each));
  }
}

bool Messenger::post(Transfer& transfer, CompletionQueue& queue) {
  Lock lock(mutex_);
  const int peer = transfer.peer;
  transfer.join(queue);
  if (!transfer.is_send) {
    matcher_.post(transfer);
  } else if (peer == roster_.rank) {
    send_to_self(transfer);
  } else {
    peer_of(peer).link.queue(transfer);
  }
  // Both ends of a collective's message know of it, so the lower rank alone dials and they share one connection.
  const bool dials = transfer.envelope.tag == kCollectiveTag ? peer > roster_.rank : transfer.is_send;
  for_each_peer(queue, peer, [&](Peer& each) {
    if (dials) each.link.want_connection();
    if (transfer.pending()) serve(each, queue, lock);
  });
  send_replies(lock);
  if (transfer.pending()) return false;
  // A drive on another thread may have taken it while the lock was released.
  const auto ended = std::find(queue.ended.rbegin(), queue.ended.rend(), &transfer);
  if (ended == queue.ended.rend()) return false;
  queue.ended.erase(ended.base() - 1);
  return true;
}

void Messenger::send_to_self(Transfer& send) {
  const auto deliver = [&](const void* data, std::size_t size) {
    for (std::span bytes(static_cast<const std::byte*>(data), size); !bytes.empty();)
      matcher_.feed(roster_.rank, bytes);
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
  Lock lock(mutex_);
  // Another thread may be moving its bytes. A receive that has no peer yet has none.
  std::optional<Turn> turn;
  if (transfer.pending() && transfer.peer != Transfer::kAnyPeer) turn.emplace(peer_of(transfer.peer), lock);
  if (!transfer.pending()) return false;
  if (!transfer.traffic) return true;
  if (transfer.is_send) {
    peer_of(transfer.peer).link.withdraw(transfer);
  } else {
    matcher_.withdraw(transfer);
  }
  --std::exchange(transfer.traffic, nullptr)->pending;
  return true;
}

void Messenger::forget(std::uint64_t context) {
  const std::lock_guard lock(mutex_);
  matcher_.forget(context);
}

void Messenger::serve(Peer& peer, const CompletionQueue& queue, Lock& lock) {
  const Turn turn(peer, lock);
  peer.link.serve(matcher_, queue.peers.size(), lock);
  if (!peer.watchers.empty()) wake_misled_watchers(peer);
  if (peer.link.is_forged()) tell_fault(peer, forgery(settings_.names[roster_.rank], settings_.names[peer.rank]), lock);
  if (const std::string why = peer.link.failure(); !why.empty())
    tell_fault(peer, failed_send(settings_.names[roster_.rank], settings_.names[peer.rank], why), lock);
}

void Messenger::tell_fault(Peer& peer, const Fault& fault, Lock& lock) {
  if (!std::exchange(peer.fault_told, true)) unlocked(lock, [&] { on_fault_(peer.rank, fault); });
}

/// Those, that is, whose descriptors no longer cover what there is to wait for, as when frames move to another flow.
void Messenger::wake_misled_watchers(Peer& peer) {
  std::vector<pollfd> needed;
  peer.link.append_to(needed, matcher_.wants(peer.rank));
  std::erase_if(peer.watchers, [&](const Watcher& watcher) {
    const auto is_covered = [&](const pollfd& need) {
      return std::ranges::any_of(watcher.descriptors, [&](const pollfd& polled) {
        return polled.fd == need.fd && (need.events & ~polled.events) == 0;
      });
    };
    if (std::ranges::all_of(needed, is_covered)) return false;
    watcher.queue->bell.ring();
    return true;
  });
}

// Any thread that passes by sends them, since the receive that caused a reply may have ended.
void Messenger::send_replies(Lock& lock) {
  for (const auto& [rank, reply] : matcher_.take_replies()) {
    peer_of(rank).link.queue(reply);
    unsent_replies_.insert(rank);
  }
  for (const int rank : std::vector(unsent_replies_.begin(), unsent_replies_.end())) {
    Peer& peer = peer_of(rank);
    const Turn turn(peer, lock);
    if (peer.link.send_replies(lock)) unsent_replies_.erase(rank);
  }
}

void Messenger::tend() {
  Lock lock(mutex_);
  send_replies(lock);
  if (settings_.interfaces.size() < 2 || Clock::now() - links_checked_ < Milliseconds(500)) return;
  links_checked_ = Clock::now();
  for (int rank = 0; rank < roster_.size(); ++rank) {
    if (!peers_.contains(rank)) continue;
    Peer& peer = peer_of(rank);
    const Turn turn(peer, lock);
    // A host that is lost altogether has been reported by then.
    const Milliseconds limit = settings_.peer_timeout + Milliseconds(2000);
    if (const auto link = unlocked(lock, [&] { return peer.link.find_silent_link(limit); })) {
      tell_fault(peer,
                 silent_link(settings_.names[roster_.rank], settings_.names[rank], settings_.interfaces[*link], limit),
                 lock);
    }
  }
}

// Only this thread removes entries from the queue's peers, so it may walk them while others add some.
std::uint64_t Messenger::drive(CompletionQueue& queue, std::vector<Transfer*>& ended) {
  Lock lock(mutex_);
  // What has ended is reported first, so that it still is if the system keeps refusing what follows.
  if (queue.ended.empty()) {
    const std::vector<int> ready = std::exchange(queue.ready, {});
    for (const int rank : ready) serve(peer_of(rank), queue, lock);
    for (const auto& [rank, traffic] : queue.peers) {
      if (!ready.empty()) break;
      if (traffic.pending > 0) for_each_peer(queue, rank, [&](Peer& peer) { serve(peer, queue, lock); });
    }
    send_replies(lock);
  }
  std::erase_if(queue.peers, [](const auto& entry) { return entry.second.pending == 0; });
  ended.clear();
  ended.swap(queue.ended);
  return queue.events;
}

void Messenger::sleep(CompletionQueue& queue, Milliseconds limit) {
  std::vector descriptors = {queue.bell.to_poll()};
  Lock lock(mutex_);
  if (!queue.ended.empty()) return;
  queue.asleep = true;
  std::vector<int> owners(1);  // Of the descriptors.
  std::vector<Peer*> watched;
  for (const auto& entry : queue.peers) {
    for_each_peer(queue, entry.first, [&](Peer& peer) {
      const Turn turn(peer, lock);
      peer.link.append_to(descriptors, matcher_.wants(peer.rank));
      peer.watchers.push_back({&queue, {descriptors.begin() + std::ssize(owners), descriptors.end()}});
      watched.push_back(&peer);
      owners.resize(descriptors.size(), peer.rank);
    });
  }
  for (const int rank : std::vector(unsent_replies_.begin(), unsent_replies_.end())) {
    const Turn turn(peer_of(rank), lock);
    if (unsent_replies_.contains(rank)) descriptors.push_back(peer_of(rank).link.replies_to_poll());
  }
  unlocked(lock, [&] {
    wait_for_any(descriptors, limit);
    if (descriptors.front().revents != 0) queue.bell.silence();
  });
  queue.asleep = false;
  for (Peer* peer : watched)
    std::erase_if(peer->watchers, [&](const Watcher& watcher) { return watcher.queue == &queue; });
  queue.ready.clear();
  for (std::size_t index = 1; index < owners.size() && descriptors.front().revents == 0; ++index) {
    const bool listed = !queue.ready.empty() && queue.ready.back() == owners[index];
    if (descriptors[index].revents != 0 && !listed) queue.ready.push_back(owners[index]);
  }
}

void Messenger::survey(const CompletionQueue& queue, std::vector<Progress>& peers) {
  const std::lock_guard lock(mutex_);
  peers.clear();
  for (const auto& [peer, traffic] : queue.peers) {
    const bool remote = peer != Transfer::kAnyPeer && peer != roster_.rank;
    if (traffic.pending > 0) peers.push_back({peer, traffic.last_event, remote && peer_of(peer).link.is_broken()});
  }
}

int Messenger::connections() {
  Lock lock(mutex_);
  int count = 0;
  for (int rank = 0; rank < roster_.size(); ++rank) {
    if (!peers_.contains(rank)) continue;
    const Turn turn(peer_of(rank), lock);
    count += peer_of(rank).link.connections();
  }
  return count;
}

}  // namespace shoal::comm
