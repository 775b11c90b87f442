#include "comm/faults/watch.hpp"

#include <sched.h>

#include <thread>
#include <utility>

#include "comm/net/wording.hpp"

namespace shoal::comm {
namespace {

// Members that are late to a mismatched call get a moment, and much longer if they could change who is in the minority.
constexpr Milliseconds kWaitForEveryone{500};
constexpr Milliseconds kWaitForMajority{10'000};
constexpr Milliseconds kShortNap{2};

}  // namespace

void Watch::check(int awaited, Instant stalled_since) {
  const Instant now = Clock::now();
  if (!start_) {
    start_ = last_look_ = stalled_since;
    health_.history().note_waiting_since(stalled_since);
  }
  health_.note_awaited(awaited);
  if (now - last_look_ >= kNap) {
    last_look_ = now;
    if (on_callers_thread_) health_.while_blocked();
    health_.note_wait_since(*start_);
  }
  health_.check({signature_.number, awaited, stalled_since, now});

  const Members& members = health_.members();
  if (now - *start_ > warning_delay(timeout_) && !std::exchange(warned_, true)) {
    health_.settings().warn(rank_text(members.my_name()) + " is still waiting for " +
                            rank_text(members.names[awaited]) + " in call " + std::to_string(signature_.number) + ", " +
                            signature_.to_string() + ", and gives up after " + seconds_text(timeout_));
  }
  if (now - *start_ <= timeout_) return;
  if (const auto findings = health_.investigate())
    throw health_.fail(blame_stall(timeout_, findings->answers, findings->waits, members.names));
}

void Watch::check_while_moving(int awaited) {
  if (const Instant now = Clock::now(); now - last_look_ >= kNap) check(awaited, now);
}

void Watch::report_mismatch(int member) {
  const Members& members = health_.members();
  for (const Instant since = Clock::now();; std::this_thread::sleep_for(kShortNap)) {
    check(member, since);
    const auto survey = health_.monitor().survey(members.context, members.ranks);
    if (!survey) continue;
    Quorum quorum = Quorum::Everyone;
    if (survey->age > kWaitForEveryone) quorum = Quorum::Decisive;
    if (survey->age > kWaitForMajority) quorum = Quorum::Present;
    if (auto fault = blame_mismatch(signature_.number, survey->answers, members.names, quorum))
      throw health_.fail(std::move(*fault));
  }
}

void Watch::await_verdict(int member) {
  for (const Instant since = Clock::now();; std::this_thread::sleep_for(kShortNap)) check(member, since);
}

bool Backoff::linger() {
  if (turns_ < spins_) {
    ++turns_;
    relax_processor();
    return true;
  }
  const Instant now = Clock::now();
  if (turns_ == spins_) {
    ++turns_;
    since_ = now;
  }
  // A progress thread shares its core with computation. Yielding would cost it a whole time slice, whereas on waking
  // from sleep it is scheduled at once. So it only spins, for about as long as a sleep and a wake-up take.
  if (now - since_ > std::chrono::microseconds(eager_ ? 1000 : 20)) return false;
  if (eager_) sched_yield();
  return true;
}

}  // namespace shoal::comm
