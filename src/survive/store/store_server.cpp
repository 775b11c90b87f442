#include "survive/store/store_server.hpp"

#include <array>
#include <chrono>
#include <list>
#include <stdexcept>
#include <tuple>
#include <utility>
#include <vector>

#include "comm/codec.hpp"

namespace shoal::survival {

struct StoreServer::Client {
  std::unique_ptr<comm::Connection> connection;
  std::string received;
  std::string unsent;
};

StoreServer::StoreServer(const comm::SideChannel& channel)
    : listener_(channel),
      thread_(std::make_unique<std::thread>(comm::start_thread("shoal-store", [this] { serve(); }))) {}

StoreServer::~StoreServer() {
  if (!owner_process_.is_this_process()) {
    std::ignore = thread_.release();
    return;
  }
  stop_.ring();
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
    std::vector polled = {stop_.to_poll()};
    for (const Client& client : clients)
      polled.push_back(client.connection->to_poll(client.unsent.empty(), !client.unsent.empty()));
    listener_.append_to(polled);
    comm::wait_for_any(polled, std::chrono::milliseconds(500));
    if (polled[0].revents != 0) return;
    auto state = polled.begin() + 1;
    for (auto client = clients.begin(); client != clients.end(); ++state) {
      client = state->revents == 0 || serve_client(*client) ? std::next(client) : clients.erase(client);
    }
    for (std::unique_ptr<comm::Connection>& connection : listener_.accept()) {
      clients.push_back({std::move(connection)});
      comm::make_room_for_descriptors(1);
    }
  }
}

bool StoreServer::serve_client(Client& client) try {
  if (client.unsent.empty()) {
    std::array<char, 4096> bytes{};
    const auto count = comm::read_some(*client.connection, bytes.data(), bytes.size());
    if (!count) return false;
    client.received.append(bytes.data(), *count);
    const std::optional<Fields> request = take_fields(client.received);
    if (!request) return client.connection->flush();
    const std::scoped_lock lock(mutex_);
    client.unsent = comm::codec::frame(table_.answer(*request));
  }
  const auto sent = comm::write_some(*client.connection, client.unsent);
  client.unsent.erase(0, sent.value_or(0));
  return sent.has_value();
} catch (const std::logic_error&) {
  return false;
}

}  // namespace shoal::survival
