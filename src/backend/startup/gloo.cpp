#include "backend/startup/gloo.hpp"

#include <torch/csrc/distributed/c10d/Utils.hpp>

#include <atomic>
#include <chrono>
#include <memory>

#include "backend/runtime/interpreter.hpp"
#include "backend/runtime/refusal.hpp"
#include "backend/startup/store.hpp"
#include "comm/os/socket.hpp"

namespace shoal::backend {
namespace {

/// This machine's name, which Gloo listens on by default, or nothing if the name has no address.
std::string resolvable_hostname() try {
  comm::resolve(comm::machine_name());
  return comm::machine_name();
} catch (const std::runtime_error&) {
  return "";
}

void check_transport(comm::Options& options) {
  const std::string wanted = comm::environment_value("GLOO_DEVICE_TRANSPORT");
  if (wanted.empty() || wanted == "TCP" || wanted == "UV") return;
  if (wanted == "TCP_TLS") {
    options.key_file = options.key_file.value_or(comm::environment_value("SHOAL_KEY_FILE"));
    SHOAL_CHECK_ARGUMENT(
        !options.key_file->empty(),
        "GLOO_DEVICE_TRANSPORT=TCP_TLS asks ranks to prove themselves, and Shoal, which stands in for "
        "Gloo, would admit whoever can write the store. Give it a key with SHOAL_KEY_FILE, or take gloo "
        "out of SHOAL_REPLACE.");
    return;
  }
  SHOAL_CHECK_ARGUMENT(wanted == "IBVERBS", "GLOO_DEVICE_TRANSPORT is \"", wanted,
                       "\", but must be TCP, TCP_TLS, UV or IBVERBS.");
  SHOAL_CHECK_ARGUMENT(
      options.transport || !comm::environment_value("SHOAL_TRANSPORT").empty(),
      "GLOO_DEVICE_TRANSPORT=IBVERBS asks for RDMA, which Shoal, standing in for Gloo, uses only if told. "
      "Choose its transport with SHOAL_TRANSPORT, or take gloo out of SHOAL_REPLACE.");
}

void choose_address(comm::Options& options, const GlooDevice& device, const Backend::StorePtr& store) {
  const std::string list = comm::environment_value("GLOO_SOCKET_IFNAME");
  if (!device.interface.empty()) {
    options.interface = device.interface;
  } else if (!device.hostname.empty()) {
    options.interface = "";  // Not the environment's.
    options.store_host = device.hostname;
  } else if (!options.interface && comm::environment_value("SHOAL_SOCKET_IFNAME").empty()) {
    if (!list.empty()) {
      options.interface = list;
    } else if (host_of(store).empty()) {
      options.store_host = resolvable_hostname();
    }
  }
}

/// Looks in the store, while a group starts, for the address that a rank on Gloo itself would publish there.
class GlooWatch {
 public:
  GlooWatch(c10d::Store& store, int rank, int size) : store_(&store), size_(size), next_(rank) {}

  /// A few ranks each time, to spare the store of a large job. Rank 0 is one of them, since all wait for it first.
  bool poll() {
    if (!watching_ || Clock::now() < due_) return false;
    due_ = Clock::now() + kPeriod;
    bool found = look_at(0);
    for (int count = 0; count < kRanksInPoll && !found; ++count) found = look_at(next_ = (next_ + 1) % size_);
    return found || culprit().has_value();
  }

  /// The rank that this one, or another of the group, has found.
  std::optional<std::string> culprit() {
    try {
      if (!culprit_ && store_->check({kFinding})) culprit_ = store_->get_to_str(kFinding);
    } catch (const std::exception&) {
      return culprit_;  // Start-up reports a store that has gone.
    }
    return culprit_;
  }

  void stop() { watching_ = false; }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kPeriod{500};
  static constexpr int kRanksInPoll = 8;
  static constexpr const char* kFinding = "shoal:rank_on_gloo";

  bool look_at(int rank) {
    try {
      if (!store_->check({"0/" + std::to_string(rank)})) return false;
      culprit_ = std::to_string(rank);
      store_->set(kFinding, *culprit_);
    } catch (const std::exception&) {
      return culprit_.has_value();
    }
    return true;
  }

  c10d::Store* store_;
  const int size_;
  int next_;
  Clock::time_point due_ = Clock::now() + kPeriod;
  std::optional<std::string> culprit_;
  std::atomic<bool> watching_ = true;
};

}  // namespace

c10::intrusive_ptr<Backend> stand_in_for_gloo(const Backend::StorePtr& store, int rank, int size, Options options,
                                              const GlooDevice& device, Backend* parent,
                                              const std::vector<int>& members) {
  SHOAL_CHECK_ARGUMENT(store, "A group needs a store in which its ranks meet.");
  check_transport(options.comm);
  choose_address(options.comm, device, store);
  options.comm.group.permissive = true;
  options.comm.group.eager |= !device.lazy.value_or(c10d::getCvarBool({"TORCH_GLOO_LAZY_INIT"}, false));
  if (parent) {
    const Options parents = parent->options();
    // The variables may have changed since the parent was made.
    const bool wants_key = comm::environment_value("GLOO_DEVICE_TRANSPORT") == "TCP_TLS";
    if (!parents.await_reconfigure && parents.comm.interface == options.comm.interface &&
        !(wants_key && parents.comm.key_file != options.comm.key_file)) {
      return parent->subgroup(members, options, store);
    }
  }
  options.comm.names = members;
  options.comm.group.name = options.group_name;
  options.global_ranks_in_group.assign(members.begin(), members.end());

  // The group and its subgroups keep this function, so it must outlive the store.
  const auto watch = std::make_shared<GlooWatch>(*store, rank, size);
  options.comm.interrupted = [watch] { return interrupted() || watch->poll(); };
  try {
    auto group = c10::make_intrusive<Backend>(store, rank, size, options);
    watch->stop();
    return group;
  } catch (const std::exception&) {
    const auto culprit = watch->culprit();
    if (!culprit) throw;
    throw c10::DistBackendError(
        c10::str("shoal: SHOAL_REPLACE makes Shoal stand in for Gloo on rank ", rank, " of this group, but rank ",
                 *culprit, " runs Gloo itself. Set the variable alike on all ranks, and install Shoal on every host."));
  }
}

}  // namespace shoal::backend
