#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "comm/os/socket.hpp"
#include "survive/store/table.hpp"

namespace shoal::survival {

/// Serves a table from a thread of its own. Its end closes every connection, which ends every wait in the store.
class StoreServer {
 public:
  /// On a free port.
  explicit StoreServer(comm::Address address);
  ~StoreServer();
  StoreServer(const StoreServer&) = delete;
  StoreServer& operator=(const StoreServer&) = delete;

  int port() const { return address_.port; }
  /// Any thread may ask.
  std::optional<std::string> find(const std::string& key);

 private:
  struct Client;

  void serve();
  /// Returns false once the connection is to be closed.
  bool attend_to(Client& client);

  comm::Address address_;
  comm::Descriptor listener_;
  comm::Descriptor stop_;
  std::mutex mutex_;
  Table table_;
  comm::Birthplace birthplace_;
  std::unique_ptr<std::thread> thread_;
};

}  // namespace shoal::survival
