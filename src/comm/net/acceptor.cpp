#include "comm/net/acceptor.hpp"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "comm/os/socket.hpp"

namespace shoal::comm {
namespace {

// In the whole process. Beyond that an acceptor keeps only as many as its own group could send at once.
constexpr std::size_t kMostUnverified = 128;

/// Each unverified connection has a copy.
const std::shared_ptr<void>& unverified_counter() {
  static const auto& counted = *new std::shared_ptr<void>(std::make_shared<char>());
  return counted;
}

}  // namespace

void Acceptor::watch(const Endpoints& endpoints) {
  listeners_.clear();
  if (endpoints.local) listeners_.push_back({.endpoint = endpoints.local, .is_local = true});
  for (const std::shared_ptr<Endpoint>& tcp : endpoints.tcp) listeners_.push_back({tcp});
  if (endpoints.libfabric) listeners_.push_back({.endpoint = endpoints.libfabric, .data_only = true});
}

void Acceptor::append_to(std::vector<pollfd>& descriptors) const {
  if (Clock::now() >= resume_) {
    for (const Listener& listener : listeners_) descriptors.push_back(listener.endpoint->to_poll());
  }
  for (const Unverified& unverified : unverified_)
    descriptors.push_back(unverified.arrival.connection->to_poll(true, false));
}

std::vector<Arrival> Acceptor::admit() {
  std::vector<Arrival> admitted;
  std::deque<Unverified> undecided;
  for (Unverified& unverified : unverified_) {
    if (read_hello(unverified, admitted)) undecided.push_back(std::move(unverified));
  }
  for (const Listener& listener : listeners_) {
    for (std::size_t accepted = 0; accepted < kMostUnverified; ++accepted) {
      Unverified unverified{listener, {.connection = listener.endpoint->accept()}};
      if (!unverified.arrival.connection) {
        // The listener stays readable while descriptors are short, and polling it would spin.
        if (errno == EMFILE || errno == ENFILE) resume_ = Clock::now() + Milliseconds(100);
        break;
      }
      unverified.deadline = Clock::now() + timeout_;
      unverified.counted = unverified_counter();
      if (read_hello(unverified, admitted)) undecided.push_back(std::move(unverified));
      evict_if_full(undecided);
    }
  }
  unverified_ = std::move(undecided);
  return admitted;
}

// A member's handshake takes a round trip, in which strangers must not crowd it out. Its first message shows the key.
void Acceptor::evict_if_full(std::deque<Unverified>& waiting) const {
  if (std::ssize(waiting) <= size_ || std::cmp_less_equal(unverified_counter().use_count(), kMostUnverified)) return;
  const auto stranger =
      std::ranges::find_if(waiting, [](const Unverified& each) { return !each.arrival.connection->has_shown_key(); });
  if (stranger != waiting.end()) {
    waiting.erase(stranger);
  } else if (waiting.size() > kMostUnverified + size_) {
    waiting.pop_front();  // Someone who watches the network can repeat a first message.
  }
}

bool Acceptor::read_hello(Unverified& unverified, std::vector<Arrival>& admitted) {
  Arrival& arrival = unverified.arrival;
  Connection& connection = *arrival.connection;
  char* rest = reinterpret_cast<char*>(&arrival.hello) + unverified.received;
  const std::size_t missing = sizeof(Hello) - unverified.received;
  const auto received = unverified.listener.is_local
                            ? receive_some(*connection.socket(), rest, missing, arrival.attachment)
                        : connection.flush() ? read_some(connection, rest, missing)
                                             : std::nullopt;
  if (!received) return false;
  unverified.received += *received;
  if (unverified.received < sizeof(Hello)) return Clock::now() < unverified.deadline;
  if (is_authentic(unverified)) admitted.push_back(std::move(arrival));
  return false;
}

bool Acceptor::is_authentic(const Unverified& unverified) {
  const Hello& hello = unverified.arrival.hello;
  if (!hello.is_valid(secret_, rank_, size_)) return false;
  // Only this user can reach a local socket, and nobody can watch one.
  if (unverified.listener.is_local) return true;
  const bool fits =
      unverified.listener.data_only ? hello.purpose == Purpose::Data : hello.purpose != Purpose::Attachment;
  return fits && nonces_.insert(hello.nonce).second;
}

}  // namespace shoal::comm
