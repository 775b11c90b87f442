#pragma once

#include <cstdint>
#include <optional>

#include "comm/faults/health.hpp"
#include "comm/faults/signature.hpp"
#include "comm/os/clock.hpp"

namespace shoal::comm {

/// The longest that a wait sleeps before it looks at the clock and the news again.
inline constexpr Milliseconds kNap{25};

/// Watches over one collective while it runs: its deadline, its one warning, and what becomes of the other members.
/// A call that never has to sleep costs it nothing, not even a look at the clock.
class Watch {
 public:
  Watch(Health& health, const Signature& signature, Milliseconds timeout, bool on_callers_thread)
      : health_(health),
        signature_(signature),
        digest_(signature.digest()),
        timeout_(timeout),
        on_callers_thread_(on_callers_thread) {}

  Health& health() const { return health_; }
  const Signature& signature() const { return signature_; }
  std::uint64_t digest() const { return digest_; }
  bool on_callers_thread() const { return on_callers_thread_; }

  /// For every turn of a wait that sleeps. Throws the group's Error when the wait should end.
  void check(int awaited, Instant stalled_since);
  /// The same, every so often, for a transfer that never has to sleep.
  void check_while_moving(int awaited);

  /// For a call that has met another signature: finds out who is at fault.
  [[noreturn]] void report_mismatch(int member);
  /// For a call that cannot go on because of something that another rank will report.
  [[noreturn]] void await_verdict(int member);

 private:
  Health& health_;
  const Signature& signature_;
  std::uint64_t digest_;
  Milliseconds timeout_;
  bool on_callers_thread_;
  std::optional<Instant> start_;
  Instant last_look_;
  bool warned_ = false;
};

/// Paces one wait: spin, then give the core to any rank that needs it, then sleep.
class Backoff {
 public:
  /// How many turns to spin. A turn that reads a socket is a system call, and is slow enough to yield after.
  static constexpr int kForFlags = 64;
  static constexpr int kForSockets = 0;

  Backoff(const Watch& watch, int spins) : eager_(watch.on_callers_thread()), spins_(spins) {}

  /// Passes a short moment. Returns false, at once, when it is time to sleep instead.
  bool linger();
  Instant since() const { return since_; }
  void reset() { turns_ = 0; }

 private:
  bool eager_;
  int spins_;
  int turns_ = 0;
  Instant since_;
};

}  // namespace shoal::comm
