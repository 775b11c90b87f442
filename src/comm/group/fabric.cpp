#include "comm/group/fabric.hpp"

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "comm/net/wording.hpp"
#include "comm/os/library.hpp"

namespace shoal::comm {
namespace {

// A survey and a wait's grace follow the silence, and must end within the time that the user set.
Milliseconds silence_limit(Milliseconds peer_timeout) {
  return std::max(peer_timeout - Milliseconds(1200), peer_timeout / 2);
}

bool has_local_peer(const Roster& roster) {
  return std::ranges::count(roster.cards, roster.cards[roster.rank].leader, &Card::leader) > 1;
}

std::vector<std::weak_ptr<Fabric>>& open_fabrics() {
  static auto& fabrics = *new std::vector<std::weak_ptr<Fabric>>;
  return fabrics;
}

// A process that exits with an error counts as dead, unless another rank's failure made it exit. Then its farewell
// passes the blame on.
void leave_at_exit(int status, void* /*unused*/) {
  std::unique_lock lock(process_mutex());
  const std::vector<std::weak_ptr<Fabric>> fabrics = open_fabrics();
  lock.unlock();
  for (const std::weak_ptr<Fabric>& weak : fabrics) {
    const std::shared_ptr<Fabric> fabric = weak.lock();
    if (!fabric || !fabric->owner_process.is_this_process()) continue;
    if (status == 0 || fabric->monitor.failed_recently()) fabric->monitor.leave();
  }
  LibraryCall::forbid_all();
}

void register_for_exit(const std::shared_ptr<Fabric>& fabric) {
  [[maybe_unused]] static const int registered = on_exit(leave_at_exit, nullptr);
  // Handlers run last to first, and a farewell needs OpenSSL, which has registered its own end by now.
  if (fabric->roster.credentials.key) {
    [[maybe_unused]] static const int again = on_exit(leave_at_exit, nullptr);
  }
  const std::lock_guard lock(process_mutex());
  std::erase_if(open_fabrics(), [](const std::weak_ptr<Fabric>& weak) { return weak.expired(); });
  open_fabrics().push_back(fabric);
}

void await_neighbours(Fabric& fabric, Milliseconds timeout, const WaitCheck& check) {
  const Settings& settings = fabric.settings;
  const Instant deadline = Clock::now() + timeout;
  for (std::chrono::microseconds pause{100};; pause = std::min(2 * pause, std::chrono::microseconds(20'000))) {
    std::vector<int> unmet = fabric.channel.unmet_neighbours();
    if (unmet.empty()) return;
    // Ranks with other neighbours are in their first call already, and must not blame this one for it.
    fabric.monitor.note_blocked_on(unmet.front());
    if (settings.interrupted()) throw interruption(settings.names[settings.rank]).to_error();
    check(unmet.front());
    if (Clock::now() > deadline) {
      const std::string address = fabric.roster.cards[unmet.front()].address.to_string();
      for (int& rank : unmet) rank = settings.names[rank];
      const Fault fault{ErrorKind::Timeout,
                        ranks_text(unmet) + " joined the group but could not be reached within " +
                            seconds_text(timeout) + "\nNothing answered at " + address +
                            ". Check whether the process is stopped and whether a firewall is in the way, or choose "
                            "another network interface with SHOAL_SOCKET_IFNAME.",
                        unmet};
      throw fabric.monitor.publish({kFirstContext, 1, fault}).to_error();
    }
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace

std::shared_ptr<Fabric> Fabric::create(Store& store, Settings settings, Milliseconds timeout,
                                       std::shared_ptr<MonitorSet> all_monitors, const WaitCheck& check) {
  Joined joined = meet(store, settings, timeout, check);
  auto fabric = std::make_shared<Fabric>(std::move(settings), std::move(joined), std::move(all_monitors));
  await_neighbours(*fabric, timeout, check);
  register_for_exit(fabric);
  return fabric;
}

Fabric::Fabric(Settings chosen, Joined joined, std::shared_ptr<MonitorSet> monitors)
    : settings(std::move(chosen)),
      roster(std::move(joined.roster)),
      ranks_on_machine(std::ranges::count(roster.cards, roster.cards[roster.rank].machine, &Card::machine)),
      arena(std::make_shared<Arena>(has_local_peer(roster))),
      messenger(roster, settings, [this](int peer, const Fault& fault) { report(peer, fault); }),
      attachments(roster),
      channel(roster, std::move(joined.acceptor), silence_limit(settings.peer_timeout)),
      monitor(roster, channel),
      all_monitors(std::move(monitors)) {
  const auto on_arrival = [this](Arrival arrival) { dispatch(std::move(arrival)); };
  const auto on_forgery = [this](int peer) {
    report(peer, forgery(settings.names[roster.rank], settings.names[peer]));
  };
  const auto on_tick = [this] {
    try {
      messenger.tend();
    } catch (const std::system_error&) {
      // This process is short of something. The next thread that waits for a message finds that too, and says so.
    }
  };
  channel.start(monitor, {on_arrival, on_forgery, on_tick});
  all_monitors->add(monitor);
}

void Fabric::dispatch(Arrival arrival) {
  const Hello& hello = arrival.hello;
  if (hello.purpose == Purpose::Data && roster.shares_host_with(hello.from)) {
    try {
      arrival.connection = accept_rings(std::move(arrival.connection), arrival.attachment);
    } catch (const std::system_error& error) {
      const int name = settings.names[roster.rank];
      return report(hello.from,
                    {ErrorKind::System, rank_text(name) + " cannot take messages: " + error.what(), {name}});
    }
  }
  if (hello.purpose == Purpose::Data || hello.purpose == Purpose::Flow || hello.purpose == Purpose::Replies)
    messenger.adopt(hello, std::move(arrival.connection));
  if (hello.purpose == Purpose::Attachment)
    attachments.arrive({hello.from, hello.context, hello.key}, std::move(arrival.attachment));
}

void Fabric::report(int peer, const Fault& fault) {
  if (!monitor.is_gone(peer)) monitor.fail_all(fault);
}

Fabric::~Fabric() {
  all_monitors->remove(monitor);
  monitor.leave();
  channel.stop();
}

}  // namespace shoal::comm
