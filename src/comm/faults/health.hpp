#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <vector>

#include "comm/faults/blame.hpp"
#include "comm/faults/history.hpp"
#include "comm/faults/monitor.hpp"
#include "comm/faults/monitor_set.hpp"
#include "comm/settings.hpp"

namespace shoal::comm {

/// Who is in one group.
struct Members {
  std::uint64_t context = 0;
  int me = 0;
  std::vector<int> ranks;  ///< Each member's rank in the roster.
  std::vector<int> names;
  std::uint64_t subgroup = 0;  ///< As in Claim, or 0 for a group with no name.
  bool permissive = false;     ///< As in GroupOptions.

  int size() const { return static_cast<int>(ranks.size()); }
  int my_name() const { return names[me]; }
};

/// Whether one group still works, as this rank sees it. Any thread may use it.
class Health {
 public:
  Health(const Settings& settings, Monitor& monitor, MonitorSet& all_monitors, const Members& members);
  /// Tells the other members how far this rank came.
  ~Health();

  const Settings& settings() const { return settings_; }
  const Members& members() const { return members_; }
  Monitor& monitor() const { return monitor_; }
  History& history() { return history_; }

  /// Fails the group on all ranks, unless it has failed already. Returns the failure that stands.
  Error fail(Fault fault);
  std::optional<Error> error();

  void throw_if_failed() {
    if (failed_.load(std::memory_order_acquire)) throw fail({});
  }

  /// Throws if the group has failed, or if what this rank has heard means that it must.
  void check(const Situation& situation) {
    if (monitor_.epoch() != quiet_epoch_.load(std::memory_order_relaxed)) check_news(situation);
  }

  /// For a message of a permissive group: its error, if the other end is gone. The group does not fail.
  std::optional<Error> lost_peer(const Situation& situation);

  bool has_halted_members();

  /// For each collective, and for each message, that the program issues.
  void note_issued(std::uint64_t call) {
    history_.issue(call);
    note_activity();
  }
  void note_activity() {
    if (monitor_.halts() != halts_seen_.load(std::memory_order_relaxed)) resume();
  }
  /// For when the program gets one of this group's errors. The loss of a rank then halts this one in all its groups.
  void note_raised(const Error& error);
  /// For a wait that may be the group's first. If it lasts, the ranks compare their lists of its members.
  void note_wait_since(Instant start);

  /// Notes which member the running collective is waiting for.
  void note_awaited(int member) { awaited_.store(member, std::memory_order_relaxed); }
  /// For a caller's thread, every so often while it is blocked on `member`, or with none on the running collective.
  /// Lets inquiries see the wait, and fails the group if the user interrupts it.
  void while_blocked(std::optional<int> member = std::nullopt);

  struct Findings {
    Answers answers;
    Waits waits;
  };
  /// For a call that has timed out, on every turn of its wait. Gives what is known once it is this rank's to judge.
  /// Another rank inquires only while its own call is overdue, so either its verdict comes or this rank's turn does.
  std::optional<Findings> investigate();

 private:
  void check_news(const Situation& situation);
  void refresh();
  void resume();

  const Settings& settings_;
  Monitor& monitor_;
  MonitorSet& all_monitors_;
  const Members& members_;
  History history_;
  std::atomic<bool> failed_{false};
  std::atomic<std::uint64_t> quiet_epoch_{0};  // An epoch at which there was no news of this group.
  std::atomic<int> awaited_{Situation::kAnyone};
  std::atomic<std::uint64_t> halts_seen_{0};
  std::atomic<bool> claim_spread_{false};
  std::mutex mutex_;
  std::uint64_t news_epoch_ = 0;
  News news_;
};

}  // namespace shoal::comm
