#include "comm/net/doorman.hpp"

#include <cerrno>

#include "comm/os/socket.hpp"

namespace shoal::comm {
namespace {

constexpr std::size_t kMaxVisitors = 128;
// A member's Hello can lag far behind its connection: it is sent when that rank next drives its transfers.
constexpr auto kHelloTimeout = std::chrono::seconds(120);

}  // namespace

void Doorman::append_to(std::vector<pollfd>& descriptors) const {
  if (Clock::now() >= resume_) {
    for (const Descriptor& listener : listeners_) descriptors.push_back({listener.get(), POLLIN, 0});
  }
  for (const Visitor& visitor : visitors_) descriptors.push_back({visitor.arrival.socket.get(), POLLIN, 0});
}

std::vector<Arrival> Doorman::admit() {
  std::vector<Arrival> admitted;
  std::deque<Visitor> undecided;
  for (Visitor& visitor : visitors_) {
    if (listen_to(visitor, admitted)) undecided.push_back(std::move(visitor));
  }
  for (const Descriptor& listener : listeners_) {
    for (std::size_t accepted = 0; accepted < kMaxVisitors; ++accepted) {
      Visitor visitor{.arrival = {.socket = accept_from(listener)}};
      if (!visitor.arrival.socket) {
        // The listener stays readable while descriptors are short, and polling it would spin.
        if (errno == EMFILE || errno == ENFILE) resume_ = Clock::now() + Milliseconds(100);
        break;
      }
      visitor.deadline = Clock::now() + kHelloTimeout;
      if (listen_to(visitor, admitted)) undecided.push_back(std::move(visitor));
      if (undecided.size() > kMaxVisitors + size_) undecided.pop_front();
    }
  }
  visitors_ = std::move(undecided);
  return admitted;
}

bool Doorman::listen_to(Visitor& visitor, std::vector<Arrival>& admitted) const {
  Arrival& arrival = visitor.arrival;
  const auto received = receive_some(arrival.socket, reinterpret_cast<char*>(&arrival.hello) + visitor.received,
                                     sizeof(Hello) - visitor.received, arrival.attachment);
  if (!received) return false;
  visitor.received += *received;
  if (visitor.received < sizeof(Hello)) return Clock::now() < visitor.deadline;
  if (arrival.hello.is_valid(secret_, rank_, size_)) admitted.push_back(std::move(arrival));
  return false;
}

}  // namespace shoal::comm
