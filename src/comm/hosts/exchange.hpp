#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "comm/faults/watch.hpp"
#include "comm/kernels/extents.hpp"
#include "comm/net/messaging/messenger.hpp"

namespace shoal::comm {

/// Messages of a collective that start together. Each is a *leg*, to or from one member. Both ends must list the legs
/// between them in the same order.
class Batch {
 public:
  /// Each begins a leg. The caller adds its bytes to what it returns.
  ExtentLists& send_to(int member) { return open(true, member); }
  ExtentLists& receive_from(int member) { return open(false, member); }

 private:
  friend class Exchanger;
  struct Address {
    bool is_send;
    int member;
    int list;
  };
  struct Leg : Transfer {
    int member = 0;
    bool reported = false;
  };

  ExtentLists& open(bool is_send, int member) {
    addresses_.push_back({is_send, member, lists_.size()});
    return lists_.open();
  }

  std::vector<Address> addresses_;
  ExtentLists lists_;
  std::vector<Leg> legs_;
  std::size_t started_ = 0;
  bool witnesses_ = false;
};

enum class Pacing : std::uint8_t {
  None,
  Answered,  ///< No rank gets more than a few windows ahead of a peer, even one that has nothing to send it.
};

/// All that the algorithms between hosts see of the network. Each message carries the call's signature.
class Exchanger {
 public:
  /// How many ticks of a pipeline a batch has to arrive.
  static constexpr std::size_t kDepth = 2;

  explicit Exchanger(Messenger& messenger) : messenger_(messenger) {}

  /// Sends and receives at the same time. Either list may be null, for no message; an empty one is a message.
  /// What arrives shows that the member has entered the call, even if what was sent to it never leaves.
  void swap(Watch& watch, int member, const ExtentList* out, const ExtentList* in);

  /// Takes each of `windows` through each of `stages` by calling `step(window, stage, batch)`. The legs that a step
  /// adds have ended before the window's next step, and those with no bytes are left out. The last stage adds none.
  ///
  /// Window w has stage s at tick w + kDepth s, and a tick waits only for the batch of kDepth ticks before. So the
  /// links stay busy while a step computes. A step may also wait for the ranks of its host: they are at the same
  /// step, and what they need from other hosts to reach it was sent in a batch that has ended.
  template <class Step>
  void pipeline(Watch& watch, std::size_t windows, int stages, Pacing pacing, Step step) {
    const Flight flight(*this);
    for (std::size_t tick = 0; tick < windows + kDepth * (stages - 1); ++tick) {
      Batch& batch = batches_[tick % kDepth];
      finish(watch, batch);
      for (int stage = stages - 1; stage >= 0; --stage) {
        if (tick >= kDepth * stage && tick - kDepth * stage < windows) step(tick - kDepth * stage, stage, batch);
      }
      drop_empty_legs(batch);
      if (pacing == Pacing::Answered && windows > 2 * kDepth) answer_one_way_legs(batch);
      start(watch, batch);
    }
  }

 private:
  /// Cancels what an exception leaves in flight, since the buffers go back to the caller.
  class Flight {
   public:
    explicit Flight(Exchanger& exchanger) : exchanger_(exchanger) {}
    ~Flight();
    Flight(const Flight&) = delete;
    Flight& operator=(const Flight&) = delete;

   private:
    Exchanger& exchanger_;
  };

  static void drop_empty_legs(Batch& batch);
  void answer_one_way_legs(Batch& batch);
  void start(Watch& watch, Batch& batch);
  void finish(Watch& watch, Batch& batch);
  static void report(Watch& watch, const Batch& batch, Batch::Leg& leg);
  static void clear(Batch& batch);

  Messenger& messenger_;
  CompletionQueue queue_;
  std::array<Batch, kDepth> batches_;
  std::vector<std::pair<int, bool>> directions_;
  std::vector<Transfer*> ended_;
  std::vector<Messenger::Progress> survey_;
};

}  // namespace shoal::comm
