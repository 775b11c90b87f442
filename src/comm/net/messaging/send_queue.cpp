#include "comm/net/messaging/send_queue.hpp"

namespace shoal::comm {

void SendQueue::add(Transfer& send) {
  send.serial = ++serial_;
  ready_.emplace(send.serial, &send);
}

void SendQueue::withdraw(Transfer& send) {
  ready_.erase(send.serial);
  remove_requested(send.rendezvous);
}

void SendQueue::take_reply(const Reply& reply) {
  credits_ += reply.credits;
  // The rendezvous is unknown if the send was given up, or if returned credits let it go first.
  if (Transfer* send = remove_requested(reply.clear_to_send)) {
    add(*send);
    send->wake();
  }
}

std::optional<SendQueue::Next> SendQueue::take() {
  using Kind = FrameHeader::Kind;
  if (has_credits_for_a_request()) {
    const auto [credits, rendezvous] = *by_credits_.begin();
    credits_ -= credits;
    Transfer* send = remove_requested(rendezvous);
    send->wake();
    return Next{send, Kind::Eager};
  }
  if (ready_.empty()) return std::nullopt;
  Transfer* send = ready_.extract(ready_.begin()).mapped();
  if (send->envelope.tag == kCollectiveTag || send->rendezvous != 0) return Next{send, Kind::Direct};
  const std::uint64_t credits = credits_for(send->envelope);
  if (credits <= credits_) {
    credits_ -= credits;
    return Next{send, Kind::Eager};
  }
  send->rendezvous = send->serial;
  requested_.emplace(send->rendezvous, send);
  by_credits_.emplace(credits, send->rendezvous);
  send->wake();
  return Next{send, Kind::RequestToSend};
}

Transfer* SendQueue::remove_requested(std::uint64_t rendezvous) {
  const auto entry = requested_.extract(rendezvous);
  if (entry.empty()) return nullptr;
  by_credits_.erase({credits_for(entry.mapped()->envelope), rendezvous});
  return entry.mapped();
}

}  // namespace shoal::comm
