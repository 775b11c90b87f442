#include "checkpoint/folder_locks.hpp"

#include <cstdlib>
#include <list>
#include <map>
#include <mutex>
#include <utility>

#include "comm/os/process.hpp"

namespace shoal::checkpoint {
namespace {

constexpr std::size_t kKeptFolders = 4;

/// Locks are taken and released outside the mutex, because that may wait for a store.
struct FolderLocks {
  std::mutex mutex;
  std::map<fs::path, std::weak_ptr<FolderLock>> all;
  std::set<fs::path> ever_used;
  std::shared_ptr<FolderLock> last;
  /// Those used more than once, the latest first.
  std::list<std::shared_ptr<FolderLock>> kept;
  std::set<std::string> leaders;
  comm::OwnerProcess owner_process;
};

/// A forked child starts with none.
FolderLocks& folder_locks() {
  static FolderLocks* locks = [] {
    // A save in the background may finish later still, and holds its own.
    std::atexit([] {
      folder_locks().last.reset();
      folder_locks().kept.clear();
    });
    return new FolderLocks;
  }();
  if (!locks->owner_process.is_this_process()) locks = new FolderLocks;
  return *locks;
}

}  // namespace

std::set<std::string> identities_of_job(const Ranks& ranks) {
  FolderLocks& locks = folder_locks();
  std::unique_lock lock(locks.mutex);
  std::vector known{own_identity()};
  known.insert(known.end(), locks.leaders.begin(), locks.leaders.end());
  lock.unlock();
  const std::vector<std::vector<std::string>> all = ranks.all_gather(known);
  std::set<std::string> job;
  for (const auto& some : all) job.insert(some.begin(), some.end());
  lock.lock();
  locks.leaders.insert(all[0][0]);
  return job;
}

std::shared_ptr<FolderLock> use_folder(const Ranks& ranks, const fs::path& root, const std::set<std::string>& job) {
  // A malformed URL may become a local name once its slashes are tidied.
  storage_of(root);
  FolderLocks& locks = folder_locks();
  const fs::path key = is_url(root) ? root / "" : fs::absolute(root) / "";
  std::unique_lock lock(locks.mutex);
  std::erase_if(locks.all, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<FolderLock> used = locks.all[key].lock();
  lock.unlock();
  if (!used || !used->is_held()) used = lock_folder(key.parent_path(), job);

  std::list<std::shared_ptr<FolderLock>> dropped;
  lock.lock();
  locks.all[key] = used;
  if (ranks.backend()) dropped.push_back(std::exchange(locks.last, used));
  if (ranks.backend() && !locks.ever_used.insert(key).second) {
    locks.kept.remove(used);
    locks.kept.push_front(used);
  }
  if (locks.kept.size() > kKeptFolders) dropped.splice(dropped.end(), locks.kept, std::prev(locks.kept.end()));
  lock.unlock();
  return used;
}

void release_folders() {
  FolderLocks& locks = folder_locks();
  std::unique_lock lock(locks.mutex);
  const auto all = std::exchange(locks.all, {});
  lock.unlock();
  for (const auto& [root, each] : all) {
    if (const auto held = each.lock()) held->release();
  }
}

}  // namespace shoal::checkpoint
