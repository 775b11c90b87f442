#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "comm/net/messages.hpp"
#include "comm/os/clock.hpp"

/// Who is to blame, as pure functions. Lists have one entry for each member of the group, and `names` gives the
/// numbers that reports use for them.
namespace shoal::comm {

/// Empty for a member that did not answer.
using Answers = std::vector<std::optional<Status>>;

enum class Quorum : std::uint8_t {
  Everyone,  ///< Judge only if all members have entered the call.
  Decisive,  ///< Judge if those that have not could no longer change who is in the majority.
  Present,   ///< Judge by those that have.
};

/// Blames the members outside the majority, or all on a tie. Empty if no disagreement shows, or without a quorum.
std::optional<Fault> blame_mismatch(std::uint64_t call, const Answers& answers, const std::vector<int>& names,
                                    Quorum quorum);

/// For each rank of the job that is blocked, the rank that it is waiting for. Both are names.
using Waits = std::map<int, int>;

/// Blames the ranks that hold up a call which has timed out. A rank that is itself waiting for another, in any group,
/// passes the blame on, unless the waits form a circle.
Fault blame_stall(Milliseconds timeout, const Answers& answers, const Waits& waits, const std::vector<int>& names);

/// The same for a message that `peer`, or with none anyone, did not send or receive. `call` describes the waiting end.
Fault blame_message(Milliseconds timeout, std::optional<int> peer, bool peer_receives, const std::string& call,
                    const Waits& waits);

/// For ranks that did not join a group in time. Those that are themselves waiting pass the blame on.
Fault pass_blame_on(const Fault& absence, const Waits& waits);

/// For a gather, scatter or all-to-all whose sizes do not pair up. Entry [i * n + j] of `sent` is what member i sends
/// to member j, and that of `expected` is what member i expects from member j. `root` is -1 if there is none.
Fault blame_sizes(std::uint64_t call, const std::string& text, const std::vector<std::uint64_t>& sent,
                  const std::vector<std::uint64_t>& expected, int root, const std::vector<int>& names,
                  const std::string& unit = "count");

/// The verdicts that follow when two ranks list different members for one subgroup. A list can never form a group if it
/// holds the other claimant. Lists that hold neither are two groups which only share a name.
std::vector<Verdict> blame_claims(const Claim& mine, const Claim& theirs);

/// A member that is gone from the group.
struct Absence {
  int member = 0;
  Departure::How how = Departure::How::Left;
  std::optional<std::uint64_t> finished;  ///< The calls that it completed, if it said.
  std::optional<Fault> cause;
  std::string place;
  Instant when;
};

/// A member that is alive, but whose program got an error for the loss of a rank, in any group, and has made no call in
/// this one since.
struct Halt {
  int member = 0;
  std::uint64_t issued = 0;  ///< The collectives that it had issued.
  Fault cause;
  bool relayed = false;
  Instant when;
};

/// Where this rank stood in the group when its own program learnt of a loss.
struct KnownLoss {
  std::uint64_t issued = 0;
  Instant when;
};

/// What a rank has heard about its group.
struct News {
  std::optional<Verdict> verdict;
  Instant verdict_time;
  std::vector<Absence> absences;  ///< In the order heard.
  bool cut_off = false;           ///< Most of the job is unreachable, so the fault lies on this side.
  std::vector<Halt> halts;
  std::map<int, KnownLoss> known_losses;  ///< By the name of the lost rank.
};

/// Where a waiting rank stands.
struct Situation {
  static constexpr int kAnyone = -1;

  std::uint64_t call = 0;  ///< 0 for a send or receive.
  int peer = kAnyone;
  /// Since when nothing has moved. Empty on entering a call.
  std::optional<Instant> stalled_since;
  Instant now;
  /// When the message was issued, for one that someone waits for.
  std::optional<Instant> issued;
};

/// The verdict if there is one, else the first death. Empty if there is neither.
std::optional<Fault> known_fault(const News& news, const std::vector<int>& names);

/// Whether the news means that a wait should end, and with what error.
/// For `permissive`, see GroupOptions.
std::optional<Fault> find_obstacle(const News& news, const Situation& situation, const std::vector<int>& names,
                                   bool permissive = false);

/// Whether a message can no longer end because its other end is gone, and with what error. A receive that is
/// only being issued must not ask, since its message may have come.
std::optional<Fault> find_lost_peer(const News& news, const Situation& situation, const std::vector<int>& names);

}  // namespace shoal::comm
