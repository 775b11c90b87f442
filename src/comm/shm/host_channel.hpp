#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "comm/faults/watch.hpp"
#include "comm/kernels/extents.hpp"
#include "comm/net/messaging/attachments.hpp"
#include "comm/os/memory.hpp"

namespace shoal::comm {

/// The shared memory through which the members of one group on one host work in lockstep. Ranks here count within
/// the host.
///
/// In a *step* each rank fills its outbox, posts its flag, waits for all other flags and reads their payloads. Steps
/// alternate between two slots. A rank reuses a slot only after every peer has posted the step in between, which they
/// do once they have finished reading it, so no acknowledgements are needed.
///
/// Two ranks also trade slots after each use. A rank then writes where it has just read, so a cache line changes cores
/// once for each payload, and not once to be written and again to be read.
class HostChannel {
 public:
  /// `members` are the group's members on this host, in order. The first one makes the memory and sends it to the rest.
  HostChannel(Watch& watch, Attachments& attachments, std::vector<int> members);
  ~HostChannel();
  HostChannel(const HostChannel&) = delete;
  HostChannel& operator=(const HostChannel&) = delete;

  int rank() const { return rank_; }
  int size() const { return size_; }
  int member(int rank) const { return members_[rank]; }
  /// The most that a payload holds: a multiple of 64, and at least 64 bytes for each rank.
  std::size_t capacity() const { return capacity_; }
  /// The largest multiple of 64 of which `pieces` make up a chunk.
  std::size_t piece_bytes(int pieces) const { return std::max<std::size_t>(64, chunk_bytes_ / pieces / 64 * 64); }

  /// Lets peers tell, should this rank stop answering, that it had entered the call.
  void enter(std::uint64_t call) const {
    if (size_ > 1) state_of(rank_).entered.store(call, std::memory_order_relaxed);
  }
  bool all_have_entered(std::uint64_t call) const;

  /// The payloads of the next step and of the last one. Both sides must give the same `bytes`, since a payload that
  /// fits travels in the flag's own cache line.
  std::byte* outbox(std::size_t bytes) const { return payload(slot(rank_, step_ + 1), bytes); }
  const std::byte* inbox(int peer, std::size_t bytes) const { return payload(slot(peer, step_), bytes); }

  /// Publishes the outbox, with release ordering. `note` and `factor` travel with the flag.
  void post(const Watch& watch, std::uint32_t note = 0, double factor = 1.0);
  /// Waits for all peers' flags, with acquire ordering, and compares their signatures with this rank's.
  void wait(Watch& watch);
  void step(Watch& watch, std::uint32_t note = 0, double factor = 1.0) {
    post(watch, note, factor);
    wait(watch);
  }

  /// Of the last step. `factors` is null if all are 1.
  std::uint32_t note(int peer) const { return peer == rank_ ? my_note_ : slot(peer, step_).note; }
  const double* factors() const { return any_factor_ ? factors_.data() : nullptr; }

  /// Says that this rank has given up a call, so its buffers may change while peers still read them.
  void withdraw(std::uint64_t call) const;
  /// For after a step that follows reads of peers' buffers. Does not return if what was read may be wrong.
  void confirm_reads(Watch& watch) const;

  /// Passes a memory file to all other ranks. Within a call, `key` tells files apart.
  void send_file(Watch& watch, std::uint64_t key, const Descriptor& file) const;
  Descriptor take_file(Watch& watch, int peer, std::uint64_t key) const;
  /// Has the first rank make a zero-filled region that all ranks map.
  std::shared_ptr<Mapping> map_together(Watch& watch, const char* purpose, std::size_t bytes) const;

 private:
  // Cache lines are fetched in pairs, so words with different writers sit 128 bytes apart.
  struct RankState {
    alignas(128) std::atomic<std::uint32_t> sleepers;  // Peers asleep on one of this rank's flags.
    std::atomic<std::uint64_t> withdrawn;              // The call that it gave up. It enters none after that.
    alignas(128) std::atomic<std::uint64_t> entered;
  };

  struct Slot {
    std::atomic<std::uint32_t> flag;  // The step's number.
    std::uint32_t note;
    std::uint64_t signature;
    double factor;
  };

  static std::byte* payload(Slot& slot, std::size_t bytes) {
    return reinterpret_cast<std::byte*>(&slot) + (bytes <= 64 - sizeof(Slot) ? sizeof(Slot) : 128);
  }
  RankState& state_of(int rank) const { return reinterpret_cast<RankState*>(base_)[rank]; }
  Slot& slot(int rank, std::uint32_t step) const {
    const std::size_t place = size_ == 2 ? (rank + step / 2) % 2 : rank;
    return *reinterpret_cast<Slot*>(base_ + size_ * sizeof(RankState) +
                                    (2 * place + step % 2) * (128 + round_up(capacity_, 128)));
  }
  void wait_for(Watch& watch, int peer) const;

  History& history_;
  Attachments& attachments_;
  std::vector<int> members_;
  int rank_;
  int size_;
  std::size_t chunk_bytes_;
  std::size_t capacity_;
  std::shared_ptr<Mapping> memory_;
  std::byte* base_ = nullptr;
  std::uint32_t step_ = 0;
  std::uint32_t my_note_ = 0;
  std::vector<double> factors_;
  bool any_factor_ = false;
};

}  // namespace shoal::comm
