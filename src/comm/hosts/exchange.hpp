#pragma once

#include <initializer_list>
#include <span>
#include <vector>

#include "comm/faults/watch.hpp"
#include "comm/kernels/stream.hpp"
#include "comm/net/messenger.hpp"

namespace shoal::comm {

/// One message of a collective, to or from a member.
struct Leg {
  bool is_send;
  int member;
  ByteStream stream;
};

inline Leg send_to(int member, ByteStream stream) { return {true, member, stream}; }
inline Leg receive_from(int member, ByteStream stream) { return {false, member, stream}; }

/// All that the algorithms between hosts see of the network.
class Exchanger {
 public:
  explicit Exchanger(Messenger& messenger) : messenger_(messenger) {}

  /// Moves the messages at the same time, and returns when all are done. Each carries the call's signature.
  void exchange(Watch& watch, std::span<const Leg> legs);
  void exchange(Watch& watch, std::initializer_list<Leg> legs) { exchange(watch, std::span(legs)); }

 private:
  void complete(Watch& watch, std::span<const Leg> legs);

  Messenger& messenger_;
  Sleeper sleeper_;
  std::vector<Transfer> transfers_;
  std::vector<Transfer*> pending_;
};

}  // namespace shoal::comm
