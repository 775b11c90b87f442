#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "comm/net/messaging/frames.hpp"

namespace shoal::comm {

/// The sends to one peer that have not begun, and what is left of the allowance there. It decides what goes out next,
/// and knows nothing of sockets or threads.
class SendQueue {
 public:
  struct Next {
    Transfer* send;
    FrameHeader::Kind kind;
  };

  void add(Transfer& send);
  void withdraw(Transfer& send);
  void hear(const Reply& reply);

  /// The caller must write at least the first header of what it takes. After an offer the send stays here.
  std::optional<Next> take();
  bool has_next() const { return !ready_.empty() || can_afford_an_offered_send(); }
  bool awaits_replies() const { return !offered_.empty(); }

 private:
  bool can_afford_an_offered_send() const { return !by_charge_.empty() && by_charge_.begin()->first <= allowance_; }
  Transfer* remove_offered(std::uint64_t ticket);

  std::map<std::uint64_t, Transfer*> ready_;                     // By serial.
  std::map<std::uint64_t, Transfer*> offered_;                   // By ticket.
  std::set<std::pair<std::uint64_t, std::uint64_t>> by_charge_;  // The same sends' charges and tickets.
  std::uint64_t allowance_ = kAllowance;
  std::uint64_t serial_ = 0;
};

}  // namespace shoal::comm
