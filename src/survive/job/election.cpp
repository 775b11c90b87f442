#include "survive/job/election.hpp"

#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <set>
#include <thread>

#include "backend/recovery.hpp"
#include "comm/codec.hpp"
#include "comm/os/socket.hpp"
#include "shoal/backend/error.hpp"
#include "shoal/backend/group.hpp"
#include "survive/job/environment.hpp"
#include "survive/job/keeper_client.hpp"
#include "survive/store/store_client.hpp"

namespace shoal::survival {
namespace {

using namespace std::chrono_literals;

constexpr const char* kVeto = "veto";

std::string call_key(std::int64_t vote) { return c10::str(vote, "/call"); }

std::string finished_key(std::int64_t vote, int member) { return c10::str(vote, "/finished/", member); }

template <class T>
T read_key(c10d::Store& store, const std::string& key) {
  std::optional<T> value = comm::codec::decode<T>(store.get_to_str(key));
  TORCH_CHECK_WITH(DistNetworkError, value, "Another program has written \"", key, "\" in the job's store.");
  return *std::move(value);
}

}  // namespace

Election::Election(const Launch& launch, const comm::SideChannel& channel, const std::string& host, int port)
    : member_(launch.rank), channel_(channel), own_store_(std::make_unique<StoreServer>(channel)) {
  // Strangers may write the launcher's store, so it only leads to the first rank's, which has the list of voters.
  const std::chrono::milliseconds timeout = comm::GroupOptions().timeout;
  const auto launchers = open_store(launch, timeout);
  const Voter self{host, channel.address(), own_store_->port(), port};
  if (member_ == 0) launchers->set("first", comm::codec::encode(Voter{.address = self.address, .port = self.port}));
  const auto first = read_key<Voter>(*launchers, "first");
  const auto store = join_store(channel, first.address, first.port, timeout);
  if (!store) throw_group_error({comm::ErrorKind::PeerLost, "rank 0 was lost as the job began shoal.survive.", {0}});
  store->set(std::to_string(member_), comm::codec::encode(self));
  for (int member = 0; member < launch.size; ++member) {
    try {
      first_members_[member] = voters_.emplace_back(read_key<Voter>(*store, std::to_string(member))).candidate_port;
    } catch (const KeyTimeout&) {
      throw_group_error(
          {comm::ErrorKind::Timeout, c10::str("rank ", member, " did not reach shoal.survive in time."), {member}});
    }
  }
}

c10::intrusive_ptr<c10d::Store> Election::join(int member) const {
  return join_store(channel_, address(member), voters_.at(member).port);
}

int Election::least_missed(const Membership& members) const {
  std::map<std::string, int> counts;
  std::pair<int, int> fullest;
  for (const auto& [member, port] : members) fullest = std::max(fullest, {++counts[voters_.at(member).host], member});
  return fullest.second;
}

std::vector<int> Election::answering(const Membership& members) const {
  std::map<int, comm::Descriptor> probes;
  comm::make_room_for_descriptors(members.size());
  for (const auto& [member, port] : members)
    probes[member] = channel_.begin_connecting(address(member), voters_.at(member).port);
  std::vector<int> found;
  const auto deadline = std::chrono::steady_clock::now() + kAnswerTime;
  for (const auto& [member, probe] : probes) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
    pollfd polled{probe.get(), POLLOUT, 0};
    if (probe && poll(&polled, 1, static_cast<int>(std::max(left, 0ms).count())) > 0 && polled.revents == POLLOUT) {
      found.push_back(member);
    }
  }
  return found;
}

Election::Result Election::agree(const Membership& local, const Membership& last, std::chrono::milliseconds timeout) {
  ++votes_;
  Membership staying = last;
  std::erase_if(staying, [&](const auto& entry) { return has_left(entry.first); });
  const std::vector<int> members = answering(staying);
  // Ranks that wait in a store, or for ranks that are well, would not hear of the fault.
  if (local.begin()->first == member_) tell_hosts(members, call_key(votes_), "+");
  Membership alive;
  for (const int member : members) alive[member] = 0;
  for (const auto& [member, port] : alive) {
    const auto store = join(member);
    try {
      if (store) return meet(*store, local, alive, timeout);
    } catch (const c10::DistError&) {
      continue;  // Its rank has ended, and the others move on to the next one too.
    }
  }
  return {{}, "this rank can reach no other, nor itself"};
}

Election::Result Election::meet(c10d::Store& store, const Membership& local, const Membership& last,
                                std::chrono::milliseconds timeout) const {
  const auto key = [&](const auto& what) { return c10::str(votes_.load(), '/', what); };
  store.set(key(member_), comm::codec::encode(local));
  const auto began = std::chrono::steady_clock::now();
  auto probed = began;
  Membership awaited = last;
  std::map<int, Membership> lists;
  while (!store.check({key("result")})) {
    if (store.check({kVeto})) return {{}, store.get_to_str(kVeto)};
    if (const std::optional<std::string> why = own_store_->find(kVeto)) return {{}, *why};
    for (const auto& [member, port] : last) {
      if (!lists.contains(member) && store.check({key(member)}))
        lists[member] = read_key<Membership>(store, key(member));
    }
    std::erase_if(awaited, [&](const auto& entry) { return lists.contains(entry.first); });
    const auto now = std::chrono::steady_clock::now();
    if (now > probed + 1s) {
      const std::vector<int> alive = answering(awaited);
      std::erase_if(awaited, [&](const auto& entry) { return std::ranges::count(alive, entry.first) == 0; });
      probed = std::chrono::steady_clock::now();
    }
    if (awaited.empty() || now > began + timeout) {
      // A host counts once all on its list are here, so it cannot count in another store as well.
      std::map<std::string, Membership> posted;
      for (const auto& [member, members] : lists) {
        const auto is_here = [&](const auto& entry) { return lists.contains(entry.first); };
        if (std::ranges::all_of(members, is_here)) posted[voters_.at(member).host] = members;
      }
      store.compareSet(key("result"), std::string(), comm::codec::encode(count(posted)));
    }
    backend::check_signals();
    std::this_thread::sleep_for(5ms);
  }
  return read_key<Result>(store, key("result"));
}

Election::Result Election::count(const std::map<std::string, Membership>& posted) const {
  std::set<std::string> hosts;
  std::string first;
  for (const Voter& voter : voters_) {
    if (!left_.contains(voter.host) && hosts.insert(voter.host).second && hosts.size() == 1) first = voter.host;
  }
  if (2 * posted.size() + (posted.contains(first) ? 1 : 0) <= hosts.size()) {
    return {{},
            c10::str("only ", posted.size(), " of the job's ", hosts.size(),
                     " hosts are left here, and the others may be going on by themselves")};
  }
  Result result;
  for (const auto& [host, members] : posted) result.members.insert(members.begin(), members.end());
  return result;
}

void Election::veto(const std::string& why, const Membership& last) const { tell_hosts(answering(last), kVeto, why); }

bool Election::is_called() const { return own_store_->find(call_key(votes_ + 1)) || own_store_->find(kVeto); }

bool Election::has_fault(int watched) const {
  if (is_called()) return true;
  if (watched == kNoMember) return false;
  constexpr int kMilliseconds = 100;
  const comm::Descriptor probe = channel_.begin_connecting(address(watched), voters_.at(watched).port);
  // A name that another user has taken is no longer the rank's.
  if (!probe) return errno == ECONNREFUSED || errno == EACCES;
  pollfd polled{probe.get(), POLLOUT, 0};
  poll(&polled, 1, kMilliseconds);
  return comm::outcome_of_dial(probe) == ECONNREFUSED;
}

bool Election::call_roll(const Membership& awaited, const Membership& last) const {
  std::vector<int> busy;
  for (const auto& [member, port] : awaited) {
    const c10::intrusive_ptr<c10d::Store> store = join(member);
    if (!store) return false;
    const std::string key = finished_key(votes_, member);
    if (!store->check({key}) && store->add(key + "/named", 1) == 1) busy.push_back(rank_among(last, member));
  }
  if (!busy.empty()) report_busy(busy);
  return true;
}

bool Election::finish(const Membership& last, std::chrono::milliseconds timeout,
                      const std::function<bool()>& gives_up) const try {
  const auto key = [&](int member) { return finished_key(votes_, member); };
  const auto tell = [&](int member) {
    const c10::intrusive_ptr<c10d::Store> store = join(member);
    if (store) store->set(key(member_), std::string("+"));
    return store.defined();
  };
  // All tell the first, which then tells all.
  const bool is_first = member_ == last.begin()->first;
  Membership awaited = is_first ? Membership(std::next(last.begin()), last.end()) : Membership{*last.begin()};
  if (!tell(last.begin()->first)) return false;
  auto roll_call = std::chrono::steady_clock::now() + comm::bounded(timeout);
  for (auto probed = std::chrono::steady_clock::now();; std::this_thread::sleep_for(5ms)) {
    const bool is_due = std::chrono::steady_clock::now() > probed + 1s;
    const std::vector<int> alive = is_due ? answering(awaited) : std::vector<int>();
    std::erase_if(awaited, [&](const auto& entry) { return own_store_->find(key(entry.first)).has_value(); });
    if (awaited.empty()) break;
    const auto is_gone = [&](const auto& entry) { return std::ranges::count(alive, entry.first) == 0; };
    if (gives_up() || is_called() || (is_due && std::ranges::any_of(awaited, is_gone))) return false;
    if (is_due && std::chrono::steady_clock::now() > roll_call) {
      const bool all_answer = call_roll(awaited, last);
      const auto now = std::chrono::steady_clock::now();
      if (!all_answer && now - roll_call > timeout) return false;
      if (all_answer) roll_call = now + comm::bounded(timeout);
    }
    if (is_due) probed = std::chrono::steady_clock::now();
    backend::check_signals();
  }
  for (auto other = std::next(last.begin()); is_first && other != last.end(); ++other) tell(other->first);
  return true;
} catch (const c10::DistError&) {
  return false;
}

void Election::tell_hosts(const std::vector<int>& members, const std::string& key, const std::string& value) const {
  std::set<std::string> told;
  for (const int member : members) {
    if (!told.insert(voters_.at(member).host).second) continue;
    try {
      if (const c10::intrusive_ptr<c10d::Store> store = join(member)) store->set(key, value);
    } catch (const c10::DistError&) {
      told.erase(voters_.at(member).host);
    }
  }
}

}  // namespace shoal::survival
