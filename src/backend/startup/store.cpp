#include "backend/startup/store.hpp"

#include <unistd.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "backend/recovery.hpp"
#include "backend/runtime/convert.hpp"
#include "backend/startup/group_registry.hpp"
#include "backend/startup/run_number.hpp"
#include "backend/startup/tcp_store.hpp"
#include "shoal/backend/group.hpp"
#include "shoal/backend/launch.hpp"

namespace shoal {
namespace {

class StoreAdapter final : public comm::Store {
 public:
  explicit StoreAdapter(c10d::Store& store) : store_(store) {}

  void set(const std::string& key, const std::string& value) override { store_.set(key, value); }

  std::optional<std::string> try_get(const std::string& key) override {
    if (!store_.check({key})) return std::nullopt;
    return store_.get_to_str(key);
  }

 private:
  c10d::Store& store_;
};

std::unique_ptr<comm::Communicator> communicator_in(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                                    comm::Options options) {
  if (options.store_host.empty()) options.store_host = backend::host_of(store);
  StoreAdapter adapter(*store);
  return std::make_unique<comm::Communicator>(adapter, rank, size, options);
}

struct JobStore {
  c10::intrusive_ptr<c10d::Store> store;
  std::string host;
  int parts = 0;
};

JobStore& overriding_store() {
  static auto& overriding = *new JobStore;
  return overriding;
}

}  // namespace

void backend::override_store(c10::intrusive_ptr<c10d::Store> store, std::string host) {
  overriding_store() = {std::move(store), std::move(host)};
}

std::string backend::host_of(c10::intrusive_ptr<c10d::Store> store) {
  while (auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get())) store = prefixed->getUnderlyingStore();
  if (const auto* tcp = dynamic_cast<const c10d::TCPStore*>(store.get()))
    return host_to_listen_towards(tcp->getHost(), tcp->getPort());
  // By its class, since a subgroup may have a clone of it.
  const c10d::Store* given = store.get();
  const c10d::Store* overriding = overriding_store().store.get();
  return given && overriding && typeid(*given) == typeid(*overriding) ? overriding_store().host : "";
}

std::shared_ptr<comm::Communicator> backend::meet(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                                  comm::Options options, std::chrono::milliseconds timeout) {
  TORCH_CHECK_VALUE(store, "A group needs a store in which its ranks meet.");
  options.group.timeout = timeout;
  const Forming forming(options);
  return translating_errors([&] { return communicator_in(store, rank, size, std::move(options)); });
}

std::shared_ptr<comm::Communicator> backend::meet(comm::Communicator& parent, const std::vector<int>& members,
                                                  const c10::intrusive_ptr<c10d::Store>& store, comm::Options options,
                                                  std::chrono::milliseconds timeout, const std::string& name) {
  options.group.timeout = timeout;
  options.group.name = name;
  options.names.clear();
  const Forming forming(options);
  if (options.store_host.empty()) options.store_host = host_of(store);
  StoreAdapter adapter(*store);
  return translating_errors([&] { return parent.split(members, adapter, std::move(options)); });
}

comm::SideChannel backend::open_side_channel(const Launch& launch) {
  comm::Options options{.group = {.name = "survive"},
                        .transport = comm::Transport::Auto,
                        .store_host = host_to_listen_towards(launch.store_host, launch.store_port)};
  const auto store = open_store_with(launch, options);
  const Forming forming(options);
  StoreAdapter adapter(*store);
  return translating_errors([&] { return comm::SideChannel(adapter, launch.rank, launch.size, options); });
}

c10::intrusive_ptr<c10d::Store> open_store(const Launch& launch, std::chrono::milliseconds timeout) {
  return backend::open_store_with(launch, {.group = {.timeout = timeout}});
}

c10::intrusive_ptr<c10d::Store> backend::open_store_with(const Launch& launch, const comm::Options& options) {
  const std::chrono::milliseconds timeout = options.group.timeout;
  if (launch.size == 1) return c10::make_intrusive<c10d::HashStore>();
  if (JobStore& overriding = overriding_store(); overriding.store) {
    overriding.store->setTimeout(timeout);
    return c10::make_intrusive<c10d::PrefixStore>(std::to_string(overriding.parts++), overriding.store);
  }

  // The server outlives every group: a fast rank that starts the next one must not reach a server about to close.
  // It is never destroyed, because a forked child that exits could not join its thread.
  static std::mutex mutex;
  static auto& stores = *new std::map<std::string, JobStore>();
  const std::lock_guard lock(mutex);
  JobStore& job = stores[c10::str(getpid(), " ", launch.rank, " ", launch.store_host, " ", launch.store_port)];
  if (!job.store) {
    const auto whole = open_tcp_store(launch, options);
    // A launcher's store outlives the processes that it restarts, and still has their keys.
    const std::int64_t run = launch.launcher_serves_store ? backend::number_this_run(*whole, launch, timeout) : 0;
    job.store = c10::make_intrusive<c10d::PrefixStore>(c10::str("shoal/", run), whole);
  }
  return c10::make_intrusive<c10d::PrefixStore>(std::to_string(job.parts++), job.store);
}

std::unique_ptr<comm::Communicator> connect(const Launch& launch, comm::Options options) {
  const auto store = backend::open_store_with(launch, options);
  return communicator_in(store, launch.rank, launch.size, std::move(options));
}

}  // namespace shoal
