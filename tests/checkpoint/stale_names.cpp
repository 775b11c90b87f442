#include "checkpoint/stale_names.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <map>
#include <mutex>
#include <string>

namespace shoal::test {
namespace {

struct Absences {
  std::mutex mutex;
  std::string folder;
  int lifetime = 0;
  /// The look-ups that each will still answer.
  std::map<std::string, int> left;
  int stale = 0;
};

std::atomic<Absences*> absences = nullptr;

bool truly_exists(const std::string& path) { return ::syscall(SYS_faccessat, AT_FDCWD, path.c_str(), F_OK) == 0; }

/// Walks the path a name at a time, as a client does.
bool is_remembered_absent(const char* path) {
  Absences* const known = absences;
  if (known == nullptr || !std::string_view(path).starts_with(known->folder)) return false;
  const std::scoped_lock lock(known->mutex);
  std::filesystem::path walked;
  for (const auto& name : std::filesystem::path(path)) {
    int& left = known->left[walked /= name];
    const bool exists = truly_exists(walked);
    if (left > 0) {
      --left;
      known->stale += exists ? 1 : 0;
      return true;
    }
    if (!exists) {
      left = known->lifetime;
      return true;
    }
  }
  return false;
}

template <typename... Arguments>
int look_up(const char* path, long call, Arguments... arguments) {
  if (!is_remembered_absent(path)) return static_cast<int>(::syscall(call, arguments...));
  errno = ENOENT;
  return -1;
}

}  // namespace

void remember_absences(const std::filesystem::path& folder, int lookups) {
  static Absences state;
  state.folder = folder;
  state.lifetime = lookups;
  absences = &state;
}

int stale_answers() { return absences.load()->stale; }

int open_unless_hidden(int folder, const char* path, int flags) {
  return look_up(path, SYS_openat, folder, path, flags, 0600);
}

void forget_absence(const char* path) {
  if (Absences* const known = absences) {
    const std::scoped_lock lock(known->mutex);
    known->left.erase(path);
  }
}

}  // namespace shoal::test

using shoal::test::look_up;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

int access(const char* path, int mode) noexcept { return look_up(path, SYS_faccessat, AT_FDCWD, path, mode); }

int stat(const char* path, struct stat* status) noexcept {
  return look_up(path, SYS_newfstatat, AT_FDCWD, path, status, 0);
}

int lstat(const char* path, struct stat* status) noexcept {
  return look_up(path, SYS_newfstatat, AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}

// The standard library opens a folder with one of these two. Nothing in this program creates a file with the first.
int openat(int folder, const char* path, int flags, ...) {
  return shoal::test::open_unless_hidden(folder, path, flags);
}

DIR* opendir(const char* path) {
  const int folder = shoal::test::open_unless_hidden(AT_FDCWD, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  return folder < 0 ? nullptr : ::fdopendir(folder);
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
