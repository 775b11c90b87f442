#include "comm/net/messaging/send_queue.hpp"

namespace shoal::comm {

void SendQueue::add(Transfer& send) {
  send.serial = ++serial_;
  ready_.emplace(send.serial, &send);
}

void SendQueue::withdraw(Transfer& send) {
  ready_.erase(send.serial);
  remove_offered(send.ticket);
}

void SendQueue::hear(const Reply& reply) {
  allowance_ += reply.refund;
  // The ticket is unknown if the send was given up, or if a refund let it go first.
  if (Transfer* send = remove_offered(reply.accepted)) {
    add(*send);
    send->wake();
  }
}

std::optional<SendQueue::Next> SendQueue::take() {
  using Kind = FrameHeader::Kind;
  if (can_afford_an_offered_send()) {
    const auto [charge, ticket] = *by_charge_.begin();
    allowance_ -= charge;
    Transfer* send = remove_offered(ticket);
    send->wake();
    return Next{send, Kind::Charged};
  }
  if (ready_.empty()) return std::nullopt;
  Transfer* send = ready_.extract(ready_.begin()).mapped();
  if (send->envelope.tag == kCollectiveTag || send->ticket != 0) return Next{send, Kind::Free};
  const std::uint64_t charge = charge_for(send->envelope);
  if (charge <= allowance_) {
    allowance_ -= charge;
    return Next{send, Kind::Charged};
  }
  send->ticket = send->serial;
  offered_.emplace(send->ticket, send);
  by_charge_.emplace(charge, send->ticket);
  send->wake();
  return Next{send, Kind::Offer};
}

Transfer* SendQueue::remove_offered(std::uint64_t ticket) {
  const auto entry = offered_.extract(ticket);
  if (entry.empty()) return nullptr;
  by_charge_.erase({charge_for(entry.mapped()->envelope), ticket});
  return entry.mapped();
}

}  // namespace shoal::comm
