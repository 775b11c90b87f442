#include "comm/net/doorman.hpp"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "comm/os/socket.hpp"

namespace shoal::comm {
namespace {

// In the whole process. Beyond that a doorman keeps only as many as its own group could send at once.
constexpr std::size_t kMaxVisitors = 128;

/// Each visitor has a copy.
const std::shared_ptr<void>& visitors_ticket() {
  static const auto& ticket = *new std::shared_ptr<void>(std::make_shared<char>());
  return ticket;
}

}  // namespace

void Doorman::watch(const Endpoints& endpoints) {
  doors_.clear();
  if (endpoints.local) doors_.push_back({.endpoint = endpoints.local, .is_local = true});
  for (const std::shared_ptr<Endpoint>& tcp : endpoints.tcp) doors_.push_back({tcp});
  if (endpoints.libfabric) doors_.push_back({.endpoint = endpoints.libfabric, .data_only = true});
}

void Doorman::append_to(std::vector<pollfd>& descriptors) const {
  if (Clock::now() >= resume_) {
    for (const Door& door : doors_) descriptors.push_back(door.endpoint->to_poll());
  }
  for (const Visitor& visitor : visitors_) descriptors.push_back(visitor.arrival.connection->to_poll(true, false));
}

std::vector<Arrival> Doorman::admit() {
  std::vector<Arrival> admitted;
  std::deque<Visitor> undecided;
  for (Visitor& visitor : visitors_) {
    if (listen_to(visitor, admitted)) undecided.push_back(std::move(visitor));
  }
  for (const Door& door : doors_) {
    for (std::size_t accepted = 0; accepted < kMaxVisitors; ++accepted) {
      Visitor visitor{door, {.connection = door.endpoint->accept()}};
      if (!visitor.arrival.connection) {
        // The listener stays readable while descriptors are short, and polling it would spin.
        if (errno == EMFILE || errno == ENFILE) resume_ = Clock::now() + Milliseconds(100);
        break;
      }
      visitor.deadline = Clock::now() + timeout_;
      visitor.ticket = visitors_ticket();
      if (listen_to(visitor, admitted)) undecided.push_back(std::move(visitor));
      make_room_among(undecided);
    }
  }
  visitors_ = std::move(undecided);
  return admitted;
}

// A member's handshake takes a round trip, in which strangers must not crowd it out. Its first message shows the key.
void Doorman::make_room_among(std::deque<Visitor>& visitors) const {
  if (std::ssize(visitors) <= size_ || std::cmp_less_equal(visitors_ticket().use_count(), kMaxVisitors)) return;
  const auto stranger =
      std::ranges::find_if(visitors, [](const Visitor& each) { return !each.arrival.connection->has_shown_key(); });
  if (stranger != visitors.end()) {
    visitors.erase(stranger);
  } else if (visitors.size() > kMaxVisitors + size_) {
    visitors.pop_front();  // Someone who watches the network can repeat a first message.
  }
}

bool Doorman::listen_to(Visitor& visitor, std::vector<Arrival>& admitted) {
  Arrival& arrival = visitor.arrival;
  Connection& connection = *arrival.connection;
  char* rest = reinterpret_cast<char*>(&arrival.hello) + visitor.received;
  const std::size_t missing = sizeof(Hello) - visitor.received;
  const auto received = visitor.door.is_local ? receive_some(*connection.socket(), rest, missing, arrival.attachment)
                        : connection.flush()  ? read_some(connection, rest, missing)
                                              : std::nullopt;
  if (!received) return false;
  visitor.received += *received;
  if (visitor.received < sizeof(Hello)) return Clock::now() < visitor.deadline;
  if (may_enter(visitor)) admitted.push_back(std::move(arrival));
  return false;
}

bool Doorman::may_enter(const Visitor& visitor) {
  const Hello& hello = visitor.arrival.hello;
  if (!hello.is_valid(secret_, rank_, size_)) return false;
  // Only this user can reach a local socket, and nobody can watch one.
  if (visitor.door.is_local) return true;
  const bool fits = visitor.door.data_only ? hello.purpose == Purpose::Data : hello.purpose != Purpose::Attachment;
  return fits && nonces_.insert(hello.nonce).second;
}

}  // namespace shoal::comm
