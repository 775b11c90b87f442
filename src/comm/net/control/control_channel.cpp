#include "comm/net/control/control_channel.hpp"

#include <algorithm>
#include <cerrno>
#include <set>
#include <system_error>
#include <utility>

namespace shoal::comm {
namespace {

constexpr Milliseconds kControlTick{100};

}  // namespace

std::vector<int> control_neighbours(int rank, int size) {
  std::set<int> neighbours;
  for (int distance = 1; distance < size; distance *= 2) {
    neighbours.insert({(rank + distance) % size, (rank + size - distance) % size});
  }
  return {neighbours.begin(), neighbours.end()};
}

ControlChannel::ControlChannel(const Roster& roster, Acceptor acceptor, Milliseconds silence_limit)
    : roster_(roster),
      acceptor_(std::move(acceptor)),
      silence_limit_(silence_limit),
      latest_serials_(roster.size()),
      unlinkable_(roster.size()),
      next_hops_(roster.size(), -1),
      unmet_(control_neighbours(roster.rank, roster.size())) {
  for (const int peer : unmet_) links_.push_back({peer, ControlLink(roster.size())});
}

void ControlChannel::start(Listener& listener, Hooks hooks) {
  listener_ = &listener;
  hooks_ = std::move(hooks);
  for (Link& link : links_) {
    if (link.peer > roster_.rank) dial(link);
  }
  if (!links_.empty()) thread_ = start_thread("shoal-control", [this] { run(); });
}

void ControlChannel::stop() {
  if (!thread_.joinable()) return;
  stopping_ = true;
  bell_.ring();
  thread_.join();
  for (const Instant deadline = Clock::now() + 5 * kControlTick; Clock::now() < deadline;) {
    std::vector<pollfd> unsent;
    const std::lock_guard lock(mutex_);
    for (Link& link : links_) {
      link.connection.flush();
      if (link.live && link.connection.has_unsent()) unsent.push_back(link.connection.to_poll(false));
    }
    if (unsent.empty()) break;
    wait_for_any(unsent, kControlTick);
  }
}

std::vector<int> ControlChannel::unmet_neighbours() const {
  const std::lock_guard lock(mutex_);
  return unmet_;
}

void ControlChannel::tell_everyone(Body body) {
  const std::lock_guard lock(mutex_);
  route({std::move(body), roster_.rank, Message::kEveryone, ++serial_});
}

void ControlChannel::reply(int rank, Body body) {
  const std::lock_guard lock(mutex_);
  route({std::move(body), roster_.rank, rank});
}

void ControlChannel::say_farewell(Body body) {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(leaving_, true)) route({std::move(body), roster_.rank, Message::kEveryone, ++serial_});
}

void ControlChannel::route(const Message& message) {
  const std::string encoded = encode(message);
  for (Link& link : links_) {
    const bool wanted = message.destination == Message::kEveryone ? link.peer != next_hops_[message.origin]
                                                                  : link.peer == next_hops_[message.destination];
    if (!wanted) continue;
    link.connection.send(encoded);
    if (link.live && link.connection.has_unsent()) bell_.ring();
  }
}

void ControlChannel::run() {
  while (!stopping_) {
    sleep();
    accept_arrivals();
    for (Link& link : links_) serve(link);
    {
      const std::lock_guard lock(mutex_);
      const bool repair_failed =
          std::ranges::any_of(links_, [](const Link& link) { return link.ended && link.is_repair; });
      links_.remove_if([](const Link& link) { return link.ended; });
      if (repair_failed && !leaving_) mend_ring();
    }
    if (Clock::now() - last_tick_ >= kControlTick) tick();
  }
}

void ControlChannel::sleep() {
  std::vector descriptors = {bell_.to_poll()};
  acceptor_.append_to(descriptors);
  {
    const std::lock_guard lock(mutex_);
    if (std::ranges::any_of(links_, &Link::ended)) return;
    for (const Link& link : links_) descriptors.push_back(link.connection.to_poll());
  }
  const auto until_tick = std::chrono::ceil<Milliseconds>(last_tick_ + kControlTick - Clock::now());
  wait_for_any(descriptors, std::max(until_tick, Milliseconds(0)));
  if (descriptors.front().revents != 0) bell_.silence();
}

void ControlChannel::accept_arrivals() {
  for (Arrival& arrival : acceptor_.admit()) {
    if (arrival.hello.purpose != Purpose::Control) {
      hooks_.on_arrival(std::move(arrival));
      continue;
    }
    const int peer = arrival.hello.from;
    const std::lock_guard lock(mutex_);
    if (leaving_) continue;
    auto link = std::ranges::find_if(
        links_, [&](const Link& l) { return l.peer == peer && !l.connection.is_attached() && !l.ended; });
    if (link == links_.end()) link = links_.insert(link, {peer, ControlLink(roster_.size()), true});
    link->connection.attach(std::move(arrival.connection), encode(Message{}));
  }
}

void ControlChannel::dial(Link& link) {
  try {
    std::unique_ptr<Connection> connection = roster_.dial(link.peer);
    link.ended = !connection && errno != EAGAIN;
    if (connection)
      link.connection.attach(std::move(connection), roster_.hello(link.peer, Purpose::Control) + encode(Message{}));
  } catch (const std::system_error&) {
    // This process is out of descriptors, which is no fault of the peer's. The next tick tries again.
  }
}

void ControlChannel::serve(Link& link) {
  const bool was_live = link.live;
  bool forged = false;
  std::vector<Message> messages;
  {
    const std::lock_guard lock(mutex_);
    link.connection.flush();
    link.ended = link.ended || !link.connection.receive(messages);
    forged = link.connection.is_forged();
    link.live = link.live || !messages.empty();
    if (link.live || link.ended) std::erase(unmet_, link.peer);
  }
  if (!messages.empty()) link.heard = Clock::now();
  for (const Message& message : messages) deliver(link, message);
  if (link.is_repair && link.live && !was_live) listener_->on_link_mended();
  if (!link.ended) return;
  // Where a link never came up, the port may by now belong to another program.
  if (forged && link.live) hooks_.on_forgery(link.peer);
  unlinkable_[link.peer] = true;
  const Ending refusal = link.is_repair ? Ending::RefusedRepair : Ending::Refused;
  listener_->on_link_ended(link.peer, link.live ? Ending::Broke : refusal);
}

void ControlChannel::deliver(const Link& via, const Message& message) {
  if (message.destination == Message::kNeighbour || message.origin == roster_.rank) return;
  if (message.destination == Message::kEveryone) {
    if (message.serial <= latest_serials_[message.origin]) return;
    latest_serials_[message.origin] = message.serial;
    if (const auto* departure = std::get_if<Departure>(&message.body)) {
      for (const int rank : departure->ranks) unlinkable_[rank] = true;
    }
    const std::lock_guard lock(mutex_);
    next_hops_[message.origin] = via.peer;
    // News spreads before this rank acts on it, so that it stays ahead of this rank's own farewell.
    if (!std::holds_alternative<Inquiry>(message.body)) route(message);
  }
  const bool for_another = message.destination != Message::kEveryone && message.destination != roster_.rank;
  if (for_another ||
      (listener_->on_message(message.origin, message.body) && std::holds_alternative<Inquiry>(message.body))) {
    const std::lock_guard lock(mutex_);
    route(message);
  }
}

void ControlChannel::tick() {
  const Instant now = Clock::now();
  // Time in which this process did not run, as after SIGSTOP, says nothing about its peers.
  if (now - last_tick_ > std::max(silence_limit_ / 2, 3 * kControlTick)) running_since_ = now;
  last_tick_ = now;
  const bool beat = now - last_heartbeat_ >= std::min(silence_limit_ / 8, Milliseconds(1000));
  if (beat) last_heartbeat_ = now;

  std::vector<int> silent;
  {
    const std::lock_guard lock(mutex_);
    for (Link& link : links_) {
      // The lower rank dials. If it has died instead, only dialling it will show that.
      if (!link.connection.is_attached() && now - link.heard > 2 * kControlTick) dial(link);
      if (!link.live || roster_.shares_host_with(link.peer)) continue;
      if (beat && !link.connection.has_unsent()) link.connection.send(encode(Message{}));
      if (is_silent(link, now)) silent.push_back(link.peer);
    }
    if (!leaving_) mend_ring();
  }
  for (const int peer : silent) listener_->on_link_silent(peer);
  listener_->on_tick();
  hooks_.on_tick();
}

// A frozen process sends nothing either, but its kernel still answers. The kernel's count, where there is one, also
// shows a connection that is being dropped while new ones get through.
bool ControlChannel::is_silent(Link& link, Instant now) const {
  const Clock::duration unheard = now - std::max(link.heard, running_since_);
  if (unheard < silence_limit_ / 2) {
    link.probe.reset();
    return false;
  }
  const Milliseconds unanswered = link.probe.silence_of(roster_.cards[link.peer].address, silence_limit_ / 2);
  return unheard > silence_limit_ && (unanswered > silence_limit_ / 2 ||
                                      unacknowledged_for(*link.connection.connection().socket()) > silence_limit_);
}

// While each rank has a link to the next one that remains, the network is connected however many have gone.
void ControlChannel::mend_ring() {
  int next = (roster_.rank + 1) % roster_.size();
  while (next != roster_.rank && unlinkable_[next]) next = (next + 1) % roster_.size();
  if (next == roster_.rank || std::ranges::any_of(links_, [&](const Link& link) { return link.peer == next; })) return;
  dial(links_.emplace_back(Link{next, ControlLink(roster_.size()), true}));
}

}  // namespace shoal::comm
