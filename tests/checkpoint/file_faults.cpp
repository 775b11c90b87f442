#include "checkpoint/file_faults.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "checkpoint/stale_names.hpp"

namespace shoal::test {
namespace {

struct FaultRecord {
  bool struck;
  char operations[4000];
};

auto* const fault_record = static_cast<FaultRecord*>(
    ::mmap(nullptr, sizeof(FaultRecord), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
std::atomic<bool> fault_armed = false;
Fault armed_fault = Fault::None;
int operations_left = 0;
std::atomic<bool> stall_armed = false;

void stall_if_armed(std::size_t bytes) {
  if (bytes >= std::size_t{256} << 10 && stall_armed.exchange(false)) ::usleep(1'100'000);
}

template <typename... Arguments>
int file_operation(const char* name, long call, Arguments... arguments) {
  if (fault_armed) {
    const std::size_t used = std::strlen(fault_record->operations);
    std::snprintf(fault_record->operations + used, sizeof fault_record->operations - used, "%s ", name);
    if (armed_fault != Fault::None && operations_left-- == 0) {
      fault_record->struck = true;
      if (armed_fault == Fault::Kill) std::raise(SIGKILL);
      errno = ENOSPC;
      return -1;
    }
  }
  return static_cast<int>(::syscall(call, arguments...));
}

}  // namespace

void arm_file_fault(Fault fault, int number) {
  *fault_record = {};
  armed_fault = fault;
  operations_left = number;
  fault_armed = true;
}

void stall_next_transfer() { stall_armed = true; }
void disarm_file_fault() { fault_armed = false; }
std::string file_operations() { return fault_record->operations; }
bool file_fault_struck() { return fault_record->struck; }

}  // namespace shoal::test

using shoal::test::file_operation;
using shoal::test::forget_absence;
using shoal::test::stall_if_armed;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

int open(const char* path, int flags, ...) {
  if ((flags & O_CREAT) == 0) return shoal::test::open_unless_hidden(AT_FDCWD, path, flags);
  forget_absence(path);
  va_list rest;
  va_start(rest, flags);
  const auto mode = va_arg(rest, mode_t);
  va_end(rest);
  return file_operation("create", SYS_openat, AT_FDCWD, path, flags, mode);
}

ssize_t pwrite(int file, const void* bytes, size_t count, off_t offset) {
  stall_if_armed(count);
  return file_operation("write", SYS_pwrite64, file, bytes, count, offset);
}

ssize_t pread(int file, void* bytes, size_t count, off_t offset) {
  stall_if_armed(count);
  return ::syscall(SYS_pread64, file, bytes, count, offset);
}

int mkdir(const char* path, mode_t mode) noexcept {
  forget_absence(path);
  return file_operation("mkdir", SYS_mkdirat, AT_FDCWD, path, mode);
}

int fsync(int file) { return file_operation("fsync", SYS_fsync, file); }
int unlink(const char* path) noexcept { return file_operation("unlink", SYS_unlinkat, AT_FDCWD, path, 0); }
int rmdir(const char* path) noexcept { return file_operation("rmdir", SYS_unlinkat, AT_FDCWD, path, AT_REMOVEDIR); }
int rename(const char* from, const char* to) noexcept {
  forget_absence(to);
  return file_operation("rename", SYS_renameat2, AT_FDCWD, from, AT_FDCWD, to, 0);
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
