#include "survive/store/store_server.hpp"

#include <poll.h>
#include <sys/eventfd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <list>
#include <stdexcept>
#include <tuple>
#include <utility>
#include <vector>

namespace shoal::survival {

struct StoreServer::Client {
  comm::Descriptor socket;
  std::string received;
  std::string unsent;
};

StoreServer::StoreServer(comm::Address address)
    : address_(address),
      listener_(comm::listen_tcp(address_)),
      stop_(comm::Descriptor::from([] { return eventfd(0, EFD_CLOEXEC); })) {
  if (!stop_) comm::throw_errno("starting a store");
  thread_ = std::make_unique<std::thread>(comm::start_thread("shoal-store", [this] { serve(); }));
}

StoreServer::~StoreServer() {
  if (!birthplace_.is_this_process()) {
    std::ignore = thread_.release();
    return;
  }
  eventfd_write(stop_.get(), 1);
  thread_->join();
}

std::optional<std::string> StoreServer::find(const std::string& key) {
  const std::scoped_lock lock(mutex_);
  const Fields found = table_.answer({"get", key});
  return found.empty() ? std::nullopt : std::optional(found.front());
}

void StoreServer::serve() {
  std::list<Client> clients;
  for (;;) {
    std::vector<pollfd> polled{{stop_.get(), POLLIN, 0}, {listener_.get(), POLLIN, 0}};
    for (const Client& client : clients) {
      polled.push_back({client.socket.get(), static_cast<short>(client.unsent.empty() ? POLLIN : POLLOUT), 0});
    }
    poll(polled.data(), polled.size(), -1);
    if (polled[0].revents != 0) return;
    auto state = polled.begin() + 2;
    for (auto client = clients.begin(); client != clients.end(); ++state) {
      client = state->revents == 0 || attend_to(*client) ? std::next(client) : clients.erase(client);
    }
    if (polled[1].revents == 0) continue;
    while (comm::Descriptor socket = comm::accept_from(listener_)) clients.push_back({std::move(socket)});
    if (errno == EAGAIN) continue;
    comm::make_room_for_descriptors(clients.size());
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

bool StoreServer::attend_to(Client& client) try {
  if (client.unsent.empty()) {
    std::array<char, 4096> bytes{};
    const auto count = comm::receive_some(client.socket, bytes.data(), bytes.size());
    if (!count) return false;
    client.received.append(bytes.data(), *count);
    const std::optional<Fields> request = take_fields(client.received);
    if (!request) return true;
    const std::scoped_lock lock(mutex_);
    client.unsent = encode_fields(table_.answer(*request));
  }
  const auto sent = comm::send_some(client.socket, client.unsent.data(), client.unsent.size());
  client.unsent.erase(0, sent.value_or(0));
  return sent.has_value();
} catch (const std::logic_error&) {
  return false;
}

}  // namespace shoal::survival
