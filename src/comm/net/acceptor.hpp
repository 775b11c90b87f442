#pragma once

#include <poll.h>

#include <deque>
#include <memory>
#include <unordered_set>
#include <vector>

#include "comm/net/roster.hpp"
#include "comm/os/clock.hpp"

namespace shoal::comm {

/// A connection that has proved itself. Nothing after its Hello has been read.
struct Arrival {
  Hello hello;
  std::unique_ptr<Connection> connection;
  Descriptor attachment;
};

/// Accepts connections, and drops those that do not open with a valid Hello that it has not seen before. It never
/// blocks, and strangers can hold only a bounded number of descriptors, for a bounded time, however many groups
/// the process has.
class Acceptor {
 public:
  /// A member's Hello can lag far behind its connection: it is sent when that rank next drives its transfers.
  static constexpr Milliseconds kHelloTimeout{120'000};

  Acceptor(const Secret& secret, int rank, int size, Milliseconds timeout = kHelloTimeout)
      : secret_(secret), rank_(rank), size_(size), timeout_(timeout) {}

  /// Watches these, in place of any that it did.
  void watch(const Endpoints& endpoints);
  void append_to(std::vector<pollfd>& descriptors) const;
  std::vector<Arrival> admit();

 private:
  struct Listener {
    std::shared_ptr<Endpoint> endpoint;
    bool is_local = false;
    bool data_only = false;
  };

  struct Unverified {
    Listener listener;
    Arrival arrival;
    std::size_t received = 0;
    Instant deadline;
    std::shared_ptr<void> counted;  // Counts it among those of all the process's acceptors.
  };

  /// Returns false once the connection is admitted or dropped.
  bool read_hello(Unverified& unverified, std::vector<Arrival>& admitted);
  void evict_if_full(std::deque<Unverified>& waiting) const;
  bool is_authentic(const Unverified& unverified);

  Secret secret_;
  int rank_;
  int size_;
  Milliseconds timeout_;
  std::vector<Listener> listeners_;
  std::deque<Unverified> unverified_;
  std::unordered_set<std::uint64_t> nonces_;
  Instant resume_;
};

}  // namespace shoal::comm
