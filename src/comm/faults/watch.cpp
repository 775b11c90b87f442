#include "comm/faults/watch.hpp"

#include <sched.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "comm/faults/wording.hpp"

namespace shoal::comm {
namespace {

// Members that are late to a mismatched call may decide who is in the minority, so they are given this long.
constexpr Milliseconds kWaitForMajority{10'000};
// How long after the timeout a rank stops waiting for another's verdict.
constexpr Milliseconds kWaitForVerdict{5'000};
constexpr Milliseconds kShortNap{2};

}  // namespace

void Watch::check(int awaited, Instant stalled_since) {
  const Instant now = Clock::now();
  if (!start_) {
    start_ = last_interrupt_check_ = stalled_since;
    health_.history().note_waiting_since(stalled_since);
  }
  if (on_callers_thread_ && now - last_interrupt_check_ >= kNap) {
    last_interrupt_check_ = now;
    health_.poll_interrupt();
  }
  health_.check({signature_.number, awaited, stalled_since, now});

  const Members& members = health_.members();
  if (now - *start_ > warning_delay(timeout_) && !std::exchange(warned_, true)) {
    health_.settings().warn(rank_text(members.my_name()) + " is still waiting for " +
                            rank_text(members.names[awaited]) + " in call " + std::to_string(signature_.number) + ", " +
                            signature_.to_string() + ", and gives up after " + seconds_text(timeout_));
  }
  if (now - *start_ > timeout_) judge_stall(awaited, now - *start_ - timeout_);
}

void Watch::judge_stall(int awaited, Clock::duration overdue) {
  const Members& members = health_.members();
  if (const auto canvass = health_.monitor().canvass(members.context, members.ranks)) {
    const bool complete = std::ranges::all_of(canvass->answers, &std::optional<Status>::has_value);
    if (complete || canvass->age > Monitor::kAnswerTime)
      throw health_.fail(blame_stall(timeout_, canvass->answers, members.names));
  } else if (overdue > kWaitForVerdict) {
    const int name = members.names[awaited];
    throw health_.fail({ErrorKind::Timeout,
                        "timed out after " + seconds_text(timeout_) + ": " + rank_text(name) +
                            " did not do its part in call " + std::to_string(signature_.number) + "\n  " +
                            signature_.to_string(),
                        {name}});
  }
}

void Watch::report_mismatch(int member) {
  const Members& members = health_.members();
  for (const Instant since = Clock::now();; std::this_thread::sleep_for(kShortNap)) {
    check(member, since);
    const auto canvass = health_.monitor().canvass(members.context, members.ranks);
    if (!canvass) continue;
    Quorum quorum = Quorum::Everyone;
    if (canvass->age > Monitor::kAnswerTime) quorum = Quorum::Decisive;
    if (canvass->age > kWaitForMajority) quorum = Quorum::Present;
    if (auto fault = blame_mismatch(signature_.number, canvass->answers, members.names, quorum))
      throw health_.fail(std::move(*fault));
  }
}

void Watch::await_verdict(int member) {
  for (const Instant since = Clock::now();; std::this_thread::sleep_for(kShortNap)) check(member, since);
}

bool Patience::linger() {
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
  // from sleep it is scheduled at once.
  if (!eager_ || now - since_ > std::chrono::microseconds(1000)) return false;
  sched_yield();
  return true;
}

}  // namespace shoal::comm
