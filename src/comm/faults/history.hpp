#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>

#include <vector>

#include "comm/faults/signature.hpp"
#include "comm/net/messages.hpp"
#include "comm/os/clock.hpp"
#include "comm/os/polled_lock.hpp"

namespace shoal::comm {

/// One rank's recent collectives in one group. The thread that runs a call writes it, and any thread may read it.
class History {
 public:
  /// Gives the members that are known to have entered a call.
  using Witness = std::function<std::vector<int>(std::uint64_t call)>;

  void issue(std::uint64_t call) { issued_.store(call); }
  std::uint64_t issued() const { return issued_.load(); }

  void enter(const Signature& signature) {
    const std::lock_guard lock(mutex_);
    recent_[signature.number % recent_.size()] = signature;
    entered_ = signature.number;
    waiting_since_ = {};
    heard_from_.clear();
  }
  void finish(std::uint64_t call) { finished_.store(call, std::memory_order_release); }
  std::uint64_t finished() const { return finished_.load(std::memory_order_acquire); }

  void note_waiting_since(Instant start) {
    const std::lock_guard lock(mutex_);
    waiting_since_ = start;
  }
  /// Records a message of the current call, which shows that its sender has entered.
  void note_message_from(int member) {
    const std::lock_guard lock(mutex_);
    heard_from_.push_back(member);
  }
  void set_witness(Witness witness) {
    const std::lock_guard lock(mutex_);
    witness_ = std::move(witness);
  }

  Status status() const {
    const std::lock_guard lock(mutex_);
    Status status{entered_, finished()};
    if (waiting_since_ != Instant()) status.waited_ms = (Clock::now() - waiting_since_) / Milliseconds(1);
    for (std::uint64_t call = entered_ - std::min<std::uint64_t>(entered_, recent_.size()) + 1; call <= entered_;
         ++call) {
      const Signature& signature = recent_[call % recent_.size()];
      status.recent.push_back({call, signature.digest(), signature.to_string()});
    }
    if (witness_) status.witnessed = witness_(entered_);
    status.witnessed.insert(status.witnessed.end(), heard_from_.begin(), heard_from_.end());
    return status;
  }

 private:
  mutable PolledLock mutex_;
  std::array<Signature, 4> recent_;
  std::atomic<std::uint64_t> issued_{0};
  std::uint64_t entered_ = 0;
  std::atomic<std::uint64_t> finished_{0};
  Instant waiting_since_;
  std::vector<int> heard_from_;

  Witness witness_;
};

}  // namespace shoal::comm
