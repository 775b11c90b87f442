#pragma once

#include <memory>
#include <string>
#include <utility>

#include "backend/recovery.hpp"
#include "survive/store/store_client.hpp"
#include "survive/store/store_server.hpp"

namespace shoal::survival {

/// Each run of the function meets in a new store. Every member opens a candidate before it knows who goes on, and the
/// first member's is used.
class StoreHost {
 public:
  explicit StoreHost(comm::SideChannel channel = {}) : channel_(std::move(channel)) {}

  /// Returns its port.
  int open_candidate() { return (candidate_ = std::make_unique<StoreServer>(channel_))->port(); }
  /// Ends the last run's store, and the candidate unless it `is_used`.
  void choose(bool is_used) {
    served_ = is_used ? std::move(candidate_) : nullptr;
    candidate_.reset();
  }
  /// Ends every wait in the store, if this process serves it.
  void close() { served_.reset(); }

  /// Has the groups that this process makes meet in that store. False if it does not answer.
  bool join(const std::string& address, int port) const {
    const auto store = join_store(channel_, address, port);
    if (store) backend::override_store(store, address);
    return store.defined();
  }
  /// The store itself stays, since other ranks may still need it.
  void leave() {
    candidate_.reset();
    backend::override_store({});
  }

 private:
  comm::SideChannel channel_;
  std::unique_ptr<StoreServer> candidate_;
  std::unique_ptr<StoreServer> served_;
};

}  // namespace shoal::survival
