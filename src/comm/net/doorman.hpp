#pragma once

#include <poll.h>

#include <deque>
#include <vector>

#include "comm/net/hello.hpp"
#include "comm/os/clock.hpp"
#include "comm/os/process.hpp"

namespace shoal::comm {

/// A connection that has proved itself. Nothing after its Hello has been read.
struct Arrival {
  Hello hello;
  Descriptor socket;
  Descriptor attachment;
};

/// Accepts connections, and drops those that do not open with a valid Hello. It never blocks, and strangers can
/// hold only a bounded number of descriptors, for a bounded time.
class Doorman {
 public:
  Doorman(const Secret& secret, int rank, int size) : secret_(secret), rank_(rank), size_(size) {}

  void add_listener(Descriptor listener) { listeners_.push_back(std::move(listener)); }
  void append_to(std::vector<pollfd>& descriptors) const;
  std::vector<Arrival> admit();

 private:
  struct Visitor {
    Arrival arrival;
    std::size_t received = 0;
    Instant deadline;
  };

  /// Returns false once the visitor is admitted or turned away.
  bool listen_to(Visitor& visitor, std::vector<Arrival>& admitted) const;

  Secret secret_;
  int rank_;
  int size_;
  std::vector<Descriptor> listeners_;
  std::deque<Visitor> visitors_;
  Instant resume_;
};

}  // namespace shoal::comm
