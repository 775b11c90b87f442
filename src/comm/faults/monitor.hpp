#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "comm/faults/blame.hpp"
#include "comm/faults/history.hpp"
#include "comm/net/control/control_channel.hpp"

namespace shoal::comm {

/// This rank's voice and memory on the control channel, for a group and all its subgroups. Ranks here are the
/// roster's.
class Monitor final : public ControlChannel::Listener {
 public:
  Monitor(const Roster& roster, ControlChannel& channel) : roster_(roster), channel_(channel) {}

  /// From here until close(), inquiries about `context` are answered from `history`.
  void open(std::uint64_t context, const History& history);
  void close(std::uint64_t context);
  /// Gives a subgroup a name, under which the claims of other ranks are compared with this one.
  void declare(const Claim& claim);
  /// Spreads the claim for a declared subgroup, unless a member has.
  void spread_claim(std::uint64_t context);
  /// Tells everyone that this rank is leaving all contexts.
  void leave();
  bool failed_recently();

  /// Changes whenever news_for might.
  std::uint64_t epoch() const { return epoch_.load(std::memory_order_acquire); }
  News news_for(std::uint64_t context, const std::vector<int>& members);
  bool is_gone(int rank);

  /// Spreads a verdict, unless the group already has one. Returns the one that stands.
  Fault publish(const Verdict& verdict);
  /// Fails every group that this rank has open.
  void fail_all(const Fault& fault);
  /// Reports a connection that ended. Unless the rank's farewell comes soon, it is declared dead.
  void suspect(int rank);

  /// Notes that the program knows of the loss of these ranks, given by name.
  void learn(const std::vector<int>& lost);
  /// Tells everyone that this rank may make no further call, until it resumes in a group.
  void halt(const Fault& cause, bool relayed);
  /// Changes with each halt.
  std::uint64_t halts() const { return halt_count_.load(); }
  void resume(std::uint64_t context);

  /// Says, again and again while it lasts, that a thread of this rank is waiting for `rank`. A wait that it
  /// `gave_up` shows for some seconds more, to those who were waiting for this rank and time out next.
  void note_blocked_on(int rank, bool gave_up = false);

  struct Survey {
    Answers answers;
    std::map<int, int> waits;  ///< Of all ranks that are blocked, members or not.
    /// All ranks that are not gone have answered, or no new answer has come for so long that the rest count as silent.
    bool settled;
    Milliseconds age;
  };
  /// Keeps an inquiry going for as long as it is called, and gives the answers so far. Gives nothing while another
  /// rank is inquiring: one rank judges, so that all get the same verdict.
  std::optional<Survey> survey(std::uint64_t context, const std::vector<int>& members);

  bool on_message(int origin, const Body& body) override;
  void on_link_ended(int peer, ControlChannel::Ending ending) override;
  void on_link_mended() override;
  void on_link_silent(int peer) override;
  void on_tick() override;

 private:
  struct OpenInquiry {
    int leader = -1;
    Instant opened;
    Instant asked;
    std::map<int, Status> answers;
    std::uint64_t tick_of_news = 0;  // When the latest rank to answer first did.
  };

  struct Context {
    const History* history = nullptr;
    std::optional<Verdict> verdict;
    Instant verdict_time;
    std::map<int, Absence> closed;
    OpenInquiry inquiry;
    std::optional<std::uint64_t> finished_at_last_fault;
    std::map<int, KnownLoss> known_losses;
    std::set<int> resumed;  // Halted ranks that have made a call here since.
    Instant created = Clock::now();
  };

  struct HaltedRank {
    Halted news;
    Instant when;
    bool resumed_somewhere = false;
  };

  std::optional<Halt> halt_of(int rank, std::uint64_t context, const Context& state) const;
  void hear_claim(const Claim& theirs);
  void adopt(Verdict verdict);
  void remember(const Fault& fault);
  bool answer(int origin, std::uint64_t context);
  Status status_in(std::uint64_t context);
  Context& context_of(std::uint64_t context);
  std::optional<Fault> recent_fault() const;
  void record(const Departure& departure);
  void announce(Departure::How how, std::vector<int> ranks);
  void announce_closed(std::uint64_t context, const Context& state);

  const Roster& roster_;
  ControlChannel& channel_;
  std::atomic<std::uint64_t> epoch_{0};
  std::mutex mutex_;
  std::map<std::uint64_t, Context> contexts_;
  std::map<int, Absence> gone_;
  std::map<int, std::pair<Instant, Departure::How>> suspects_;
  std::map<int, HaltedRank> halted_;
  std::atomic<std::uint64_t> halt_count_{0};
  std::optional<Halted> own_halt_;  // As last told, until this rank resumes anywhere.
  std::set<int> learnt_;
  std::deque<Claim> own_claims_;
  std::deque<Claim> claims_;
  std::uint64_t ticks_ = 0;
  int blocked_on_ = -1;
  Instant blocked_until_;
  std::optional<Fault> last_fault_;
  Instant last_fault_time_;
};

}  // namespace shoal::comm
