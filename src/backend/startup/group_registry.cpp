#include "backend/startup/group_registry.hpp"

#include <limits>
#include <mutex>
#include <utility>
#include <vector>

#include "backend/recovery.hpp"
#include "backend/runtime/interpreter.hpp"
#include "comm/os/process.hpp"

namespace shoal::backend {
namespace {

/// Guarded by comm::process_mutex().
struct GroupRegistry {
  std::vector<std::weak_ptr<comm::Communicator>> groups;
  std::chrono::milliseconds timeout = comm::GroupOptions().timeout;
};

GroupRegistry& registry() {
  static auto& all = *new GroupRegistry;
  return all;
}

std::atomic<std::uint64_t> aborts_of_all{0};

}  // namespace

Forming::Forming(comm::Options& options)
    : aborts_ignored_(std::make_shared<std::atomic<std::uint64_t>>(aborts_of_all.load())) {
  if (!options.interrupted) options.interrupted = interrupted;
  options.interrupted = [own = std::move(options.interrupted), ignored = aborts_ignored_] {
    return aborts_of_all > *ignored || own();
  };
}

Forming::~Forming() { *aborts_ignored_ = std::numeric_limits<std::uint64_t>::max(); }

void register_group(const std::shared_ptr<comm::Communicator>& group, std::chrono::milliseconds timeout) {
  const std::lock_guard lock(comm::process_mutex());
  std::erase_if(registry().groups, [](const auto& known) { return known.expired(); });
  registry().groups.push_back(group);
  registry().timeout = timeout;
}

void abort_all_groups(const std::string& reason) {
  ++aborts_of_all;
  std::unique_lock lock(comm::process_mutex());
  const auto groups = registry().groups;
  lock.unlock();
  for (const auto& known : groups) {
    if (const auto group = known.lock()) group->abort(reason);
  }
}

std::chrono::milliseconds latest_timeout() {
  const std::lock_guard lock(comm::process_mutex());
  return registry().timeout;
}

}  // namespace shoal::backend
