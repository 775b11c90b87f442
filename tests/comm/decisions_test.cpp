// The pure functions: who is to blame, how hosts are arranged, and which algorithm serves a call.

#include <algorithm>
#include <bit>
#include <utility>

#include "comm/choice.hpp"
#include "comm/faults/blame.hpp"
#include "comm/hosts/topology.hpp"
#include "comm/net/control/control_channel.hpp"
#include "comm/shm/copy_trials.hpp"
#include "job.hpp"

namespace shoal::comm::test {
namespace {

std::vector<int> tens() { return {10, 11, 12, 13}; }

Status in_call(std::uint64_t call, std::uint64_t signature = 1, std::uint64_t waited_ms = 1000) {
  return {call, call - 1, waited_ms, {{call, signature, "barrier()"}}};
}

Status after_call(std::uint64_t call) { return {call, call}; }

void expect_fault(const std::optional<Fault>& fault, ErrorKind kind, const std::vector<int>& culprits,
                  const std::string& phrase) {
  expect_report(fault ? std::optional(fault->to_error()) : std::nullopt, kind, culprits, {phrase});
}

TEST(Blame, AMismatchWaitsForTheVotesThatMatter) {
  const Answers open = {in_call(5, 1), in_call(5, 2), after_call(4), std::nullopt};
  EXPECT_FALSE(blame_mismatch(5, open, tens(), Quorum::Decisive));
  expect_fault(blame_mismatch(5, open, tens(), Quorum::Present), ErrorKind::Mismatch, {10, 11}, "has not entered");
  const Answers scattered = {in_call(5, 1), in_call(5, 2), in_call(5, 3), in_call(5, 2)};
  expect_fault(blame_mismatch(5, scattered, tens(), Quorum::Everyone), ErrorKind::Mismatch, {10, 12}, "call 5");
}

TEST(Blame, AStallSparesThoseWhoAreThemselvesHeldUp) {
  const auto blame = [](const Answers& answers, const Waits& waits = {}) {
    return blame_stall(1s, answers, waits, tens());
  };
  Status witness = in_call(4);
  witness.witnessed = {3};
  expect_fault(blame({in_call(5), in_call(5), witness, std::nullopt}), ErrorKind::Timeout, {13},
               "did not finish call 4");
  expect_fault(blame({in_call(5), after_call(4), after_call(4), in_call(5)}, {{11, 12}}), ErrorKind::Timeout, {12},
               "never entered");
  const Answers one_absent = {in_call(5), after_call(4), in_call(5), in_call(5)};
  expect_fault(blame(one_absent, {{11, 20}, {20, 21}}), ErrorKind::Timeout, {21}, "rank 20: is waiting for rank 21");
  expect_fault(blame(one_absent, {{11, 10}, {10, 11}}), ErrorKind::Timeout, {11}, "never entered");
  expect_fault(blame(one_absent, {{11, 10}}), ErrorKind::Timeout, {11}, "never entered");
  expect_fault(blame({in_call(5), in_call(5, 1, 3), in_call(5), in_call(5)}), ErrorKind::Timeout, {11}, "too late");
  expect_fault(blame(Answers(4, in_call(5))), ErrorKind::Timeout, {}, "all ranks entered");
}

TEST(Blame, UnpairedSizesFallOnWhoeverIsInMostDisputes) {
  const auto blame = [](const std::vector<int>& wrong_senders_to_zero, int root) {
    std::vector<std::uint64_t> sent(16, 3);
    for (const std::size_t sender : wrong_senders_to_zero) sent[4 * sender] = 8;
    return blame_sizes(1, "gather()", sent, std::vector<std::uint64_t>(16, 3), root, tens());
  };
  expect_fault(blame({2}, 0), ErrorKind::Mismatch, {12}, "count=8");
  expect_fault(blame({1, 2, 3}, 0), ErrorKind::Mismatch, {10}, "count=3");
  expect_fault(blame({2}, -1), ErrorKind::Mismatch, {10, 12}, "count=8");
}

TEST(Blame, InAPermissiveGroupALossEndsOnlyTheMessagesOfTheLost) {
  const Instant start = Instant() + 1h;
  News news{.absences = {{.member = 2, .how = Departure::How::Died, .when = start},
                         {.member = 1, .how = Departure::How::Died, .when = start + 1s}}};
  const auto waiting_for = [&](int peer) { return Situation{0, peer, start, start + 5s}; };
  EXPECT_FALSE(find_obstacle(news, waiting_for(1), tens(), /*permissive=*/true));
  EXPECT_FALSE(find_lost_peer(news, waiting_for(3), tens()));
  EXPECT_FALSE(find_lost_peer(news, waiting_for(Situation::kAnyone), tens()));
  EXPECT_FALSE(find_lost_peer(news, {0, 1, start, start + 1100ms}, tens()));
  expect_fault(find_lost_peer(news, waiting_for(1), tens()), ErrorKind::PeerLost, {11}, "died");
  expect_fault(find_obstacle(news, {.call = 8}, tens(), /*permissive=*/true), ErrorKind::PeerLost, {12}, "died");

  news.absences.push_back({.member = 3, .when = start + 2s});
  expect_fault(find_lost_peer(news, waiting_for(3), tens()), ErrorKind::PeerLost, {13}, "left the group");
  expect_fault(find_lost_peer(news, waiting_for(Situation::kAnyone), tens()), ErrorKind::PeerLost, {12}, "died");
}

TEST(Blame, ALossEndsOnlyTheWaitsThatHaveStopped) {
  const Instant start = Instant() + 1h;
  News news{.absences = {{.member = 2, .how = Departure::How::Died, .when = start},
                         {.member = 1, .how = Departure::How::Died, .when = start + 200ms}}};
  EXPECT_FALSE(find_obstacle(news, {7, 0, start + 5s, start + 5100ms}, tens()));
  expect_fault(find_obstacle(news, {7, 0, start, start + 500ms}, tens()), ErrorKind::PeerLost, {12}, "died");
  expect_fault(find_obstacle(news, {.call = 8}, tens()), ErrorKind::PeerLost, {12}, "died");

  news = {.cut_off = true};
  for (const int member : {0, 1, 2}) news.absences.push_back({.member = member, .how = Departure::How::Unreachable});
  expect_fault(known_fault(news, tens()), ErrorKind::PeerLost, {13}, "cut off");
}

TEST(Layout, EveryHostIsInOneNodeAndEveryMemberInOneLane) {
  for (int hosts = 1; hosts <= 40; ++hosts) {
    std::vector<int> places;
    for (int host = 0; host < hosts; ++host) places.insert(places.end(), 2 + host % 4, 100 - host);
    const Topology topology(places);
    std::vector<int> seen(places.size());
    for (int node = 0; node < topology.nodes(); ++node) {
      for (int lane = 0; lane < topology.lanes(); ++lane) {
        topology.for_each_in_lane(lane, topology.first_host(node), topology.first_host(node + 1), [&](int member) {
          ++seen[member];
          EXPECT_EQ(topology.node_of(topology.host_of(member)), node);
        });
      }
    }
    EXPECT_EQ(seen, std::vector(places.size(), 1));
  }
}

TEST(Layout, ControlLinksAreMutualAndFew) {
  for (const int size : {2, 3, 7, 64, 100}) {
    for (int rank = 0; rank < size; ++rank) {
      const std::vector<int> neighbours = control_neighbours(rank, size);
      EXPECT_LE(neighbours.size(), 2 * std::bit_width(static_cast<unsigned>(size)));
      for (const int other : neighbours) EXPECT_EQ(std::ranges::count(control_neighbours(other, size), rank), 1);
    }
  }
}

TEST(Choice, DataRidesOnTheAgreementOnlyWhileLatencyRules) {
  const std::size_t chunk = Options().chunk_bytes;
  EXPECT_TRUE(ride_on_agreement(128 << 10, 2, 2, chunk));
  EXPECT_FALSE(ride_on_agreement(128 << 10, 2, 1024, chunk));
  EXPECT_TRUE(ride_on_agreement(4 << 10, 1, 1024, chunk));
  EXPECT_FALSE(ride_on_agreement(64 << 20, 2, 2, chunk));
}

TEST(Choice, TheFasterCopyIsFoundAndFoundAgainWhenTheMachineChanges) {
  CopyTrials trials;
  bool last = true;
  int streak = 0;
  for (const bool kernel_is_faster : {true, false, true}) {
    std::uint32_t slow_calls = 0;
    for (std::uint32_t call = 0; call < CopyTrials::kPeriod; ++call) {
      const bool by_kernel = trials.wants_kernel();
      const bool slow = by_kernel != kernel_is_faster;
      streak = std::exchange(last, by_kernel) == by_kernel ? streak + 1 : 0;
      const double cold_caches = streak < 3 && !slow ? 100 : 0;
      trials.record(by_kernel, (slow ? 2 : 1) + cold_caches);
      slow_calls += slow ? 1 : 0;
    }
    EXPECT_EQ(slow_calls, CopyTrials::kRun);
  }
}

TEST(Choice, AKernelThatNeverCopiedIsNotPreferred) {
  CopyTrials trials;
  while (trials.is_trial()) trials.record(false, 1);
  EXPECT_FALSE(trials.wants_kernel());
}

}  // namespace
}  // namespace shoal::comm::test
