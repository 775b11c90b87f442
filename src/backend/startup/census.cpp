#include "backend/startup/census.hpp"

#include <mutex>
#include <vector>

#include "comm/os/process.hpp"

namespace shoal::backend {
namespace {

/// Guarded by comm::process_mutex().
struct Census {
  std::vector<std::weak_ptr<comm::Communicator>> groups;
  std::chrono::milliseconds timeout = comm::GroupOptions().timeout;
};

Census& census() {
  static auto& all = *new Census;
  return all;
}

}  // namespace

void count_group(const std::shared_ptr<comm::Communicator>& group, std::chrono::milliseconds timeout) {
  const std::lock_guard lock(comm::process_mutex());
  std::erase_if(census().groups, [](const auto& known) { return known.expired(); });
  census().groups.push_back(group);
  census().timeout = timeout;
}

void abort_all_groups(const std::string& reason) {
  std::unique_lock lock(comm::process_mutex());
  const auto groups = census().groups;
  lock.unlock();
  for (const auto& known : groups) {
    if (const auto group = known.lock()) group->abort(reason);
  }
}

std::chrono::milliseconds latest_timeout() {
  const std::lock_guard lock(comm::process_mutex());
  return census().timeout;
}

}  // namespace shoal::backend
