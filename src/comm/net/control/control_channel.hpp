#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <mutex>
#include <thread>
#include <vector>

#include "comm/net/acceptor.hpp"
#include "comm/net/control/control_link.hpp"
#include "comm/net/host_probe.hpp"
#include "comm/net/roster.hpp"
#include "comm/os/sleep.hpp"

namespace shoal::comm {

/// The ranks at distances 1, 2, 4 and so on from `rank`, in both directions around the ring.
std::vector<int> control_neighbours(int rank, int size);

/// A network with no centre that reaches every rank in O(log size) hops, over O(log size) connections per rank.
/// Its thread also accepts all other connections.
class ControlChannel {
 public:
  enum class Ending : std::uint8_t {
    Broke,          ///< The link had carried messages, so a farewell cannot have been missed.
    Refused,        ///< It was to a neighbour, and never came up.
    RefusedRepair,  ///< It was to bridge a gap, and never came up.
  };

  /// Called on the channel's thread, with no lock held.
  class Listener {
   public:
    virtual ~Listener() = default;
    /// Returning false stops an Inquiry from spreading through this rank.
    virtual bool on_message(int origin, const Body& body) = 0;
    virtual void on_link_ended(int peer, Ending ending) = 0;
    virtual void on_link_mended() = 0;
    /// Repeated on every tick while the peer's machine does not respond.
    virtual void on_link_silent(int peer) = 0;
    virtual void on_tick() = 0;
  };

  /// A link counts as silent after `silence_limit`.
  ControlChannel(const Roster& roster, Acceptor acceptor, Milliseconds silence_limit);
  ~ControlChannel() { stop(); }

  /// What the channel's thread does for others. They too are called with no lock held.
  struct Hooks {
    std::function<void(Arrival)> on_arrival;
    std::function<void(int peer)> on_forgery;
    std::function<void()> on_tick;
  };
  void start(Listener& listener, Hooks hooks);
  /// Gives unsent messages a moment to leave, then ends the thread.
  void stop();

  /// The neighbours that have neither been heard from nor been lost. Leaving before there are none would look like
  /// death to them.
  std::vector<int> unmet_neighbours() const;

  void tell_everyone(Body body);
  /// Goes back along the path of that rank's latest message to everyone.
  void reply(int rank, Body body);
  /// Tells everyone, and takes no new links afterwards.
  void say_farewell(Body body);

 private:
  struct Link {
    int peer;
    ControlLink connection;
    bool is_repair = false;
    bool live = false;
    bool ended = false;
    Instant heard = Clock::now();
    HostProbe probe;
  };

  void run();
  void sleep();
  void accept_arrivals();
  void serve(Link& link);
  void deliver(const Link& via, const Message& message);
  void tick();
  bool is_silent(Link& link, Instant now) const;
  void dial(Link& link);
  void mend_ring();
  void route(const Message& message);

  const Roster& roster_;
  Acceptor acceptor_;
  Milliseconds silence_limit_;
  Listener* listener_ = nullptr;
  Hooks hooks_;
  Bell bell_;
  std::atomic<bool> stopping_{false};
  std::thread thread_;

  // Only the thread uses these.
  Instant running_since_ = Clock::now();
  Instant last_tick_ = running_since_;
  Instant last_heartbeat_ = running_since_;
  std::vector<std::uint64_t> latest_serials_;
  std::vector<bool> unlinkable_;

  // Only the thread adds or removes links, so it may walk the list without the mutex.
  mutable std::mutex mutex_;
  std::list<Link> links_;
  std::vector<int> next_hops_;
  std::vector<int> unmet_;
  std::uint64_t serial_ = 0;
  bool leaving_ = false;
};

}  // namespace shoal::comm
