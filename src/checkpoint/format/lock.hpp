#pragma once

#include <chrono>
#include <memory>
#include <set>
#include <string>

#include "checkpoint/format/file.hpp"

/// Keeps a second job from saving to a folder. On a file system the lock is the kernel's, on the file .shoal-lock. In a
/// store it is a *lease*: a file .shoal-lock-<random> that its holder rewrites every few seconds.
namespace shoal::checkpoint {

/// One line that tells this process from all others.
std::string own_identity();

/// The destructor releases it. In a forked child it is never held, and releasing it does nothing.
class FolderLock {
 public:
  virtual ~FolderLock() = default;

  /// It is lost if its file is deleted, as by a job that took its holder for dead.
  virtual bool is_held() const = 0;
  virtual void release() noexcept = 0;
};

struct LockTimes {
  /// A killed process keeps its locks until the kernel has freed its memory.
  std::chrono::milliseconds to_die = std::chrono::seconds(3);
  /// An NFS server keeps the locks of a lost host for 90 s by default.
  std::chrono::milliseconds to_forget_host = std::chrono::seconds(100);
  std::chrono::milliseconds renewal = std::chrono::seconds(3);
  std::chrono::milliseconds lease = std::chrono::seconds(30);
};

/// Takes the lock from a dead process, or from one of the identities in `job`. If another holds it, throws a
/// CheckpointError of the kind Unfit.
std::unique_ptr<FolderLock> lock_folder(const fs::path& root, const std::set<std::string>& job,
                                        const LockTimes& times = {});

}  // namespace shoal::checkpoint
