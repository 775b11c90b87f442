#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "comm/net/messaging/frames.hpp"

namespace shoal::comm {

/// The sends to one peer that have not begun, and the credits that are left there. It decides what goes out next,
/// and knows nothing of sockets or threads.
class SendQueue {
 public:
  struct Next {
    Transfer* send;
    FrameHeader::Kind kind;
  };

  void add(Transfer& send);
  void withdraw(Transfer& send);
  void take_reply(const Reply& reply);

  /// The caller must write at least the first header of what it takes. After a request to send, it stays here.
  std::optional<Next> take();
  bool has_next() const { return !ready_.empty() || has_credits_for_a_request(); }
  bool awaits_replies() const { return !requested_.empty(); }

 private:
  bool has_credits_for_a_request() const { return !by_credits_.empty() && by_credits_.begin()->first <= credits_; }
  Transfer* remove_requested(std::uint64_t rendezvous);

  std::map<std::uint64_t, Transfer*> ready_;                      // By serial.
  std::map<std::uint64_t, Transfer*> requested_;                  // By rendezvous.
  std::set<std::pair<std::uint64_t, std::uint64_t>> by_credits_;  // The same sends' credits and rendezvous.
  std::uint64_t credits_ = kCredits;
  std::uint64_t serial_ = 0;
};

}  // namespace shoal::comm
