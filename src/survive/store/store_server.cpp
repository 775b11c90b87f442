#include "survive/store/store_server.hpp"

#include <chrono>
#include <list>
#include <stdexcept>
#include <tuple>
#include <utility>
#include <vector>

#include "comm/codec.hpp"

namespace shoal::survival {

struct StoreServer::Client {
  comm::BufferedConnection connection;
  std::string received;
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
    for (const Client& client : clients) polled.push_back(client.connection.to_poll(!client.connection.has_unsent()));
    listener_.append_to(polled);
    comm::wait_for_any(polled, std::chrono::milliseconds(500));
    if (polled[0].revents != 0) return;
    auto state = polled.begin() + 1;
    for (auto client = clients.begin(); client != clients.end(); ++state) {
      client = state->revents == 0 || serve_client(*client) ? std::next(client) : clients.erase(client);
    }
    for (std::unique_ptr<comm::Connection>& connection : listener_.accept()) {
      clients.emplace_back().connection.attach(std::move(connection));
      comm::make_room_for_descriptors(1);
    }
  }
}

bool StoreServer::serve_client(Client& client) try {
  if (!client.connection.flush()) return false;
  if (client.connection.has_unsent()) return true;
  const bool open = client.connection.receive(client.received);
  const std::optional<Fields> request = take_fields(client.received);
  if (!request) return open;
  const std::scoped_lock lock(mutex_);
  return client.connection.send(comm::codec::frame(table_.answer(*request))) && open;
} catch (const std::logic_error&) {
  return false;
}

}  // namespace shoal::survival
