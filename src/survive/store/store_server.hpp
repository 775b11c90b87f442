#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "comm/group/side_channel.hpp"
#include "comm/os/sleep.hpp"
#include "survive/store/table.hpp"

namespace shoal::survival {

/// Serves a table from a thread of its own. Its end closes every connection, which ends every wait in the store.
class StoreServer {
 public:
  /// On a free port.
  explicit StoreServer(const comm::SideChannel& channel);
  ~StoreServer();
  StoreServer(const StoreServer&) = delete;
  StoreServer& operator=(const StoreServer&) = delete;

  int port() const { return listener_.port(); }
  /// Any thread may ask.
  std::optional<std::string> find(const std::string& key);

 private:
  struct Client;

  void serve();
  /// Returns false once the connection is to be closed.
  bool serve_client(Client& client);

  comm::SideChannel::Listener listener_;
  comm::Bell stop_;
  std::mutex mutex_;
  Table table_;
  comm::OwnerProcess owner_process_;
  std::unique_ptr<std::thread> thread_;
};

}  // namespace shoal::survival
