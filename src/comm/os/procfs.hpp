#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

/// What /proc tells of processes. For one that is gone, or hidden from this user, each result is empty.
namespace shoal::comm {

struct ProcessStatus {
  pid_t id = 0;
  pid_t parent = 0;
  pid_t group = 0;
  int terminal = 0;
  bool is_zombie = false;
  /// Tells it from other processes that have had its id.
  std::uint64_t start_time = 0;
};

std::optional<ProcessStatus> status_of(pid_t process);
/// The process, its parent, and so on.
std::vector<ProcessStatus> ancestry_of(pid_t process);
std::vector<std::string> arguments_of(pid_t process);
/// Each is NAME=VALUE, as it was when the process started.
std::vector<std::string> environment_of(pid_t process);
std::vector<pid_t> threads_of(pid_t process);

std::vector<pid_t> all_processes();
/// Of this process.
std::vector<int> open_descriptors();
std::string own_program();
std::uint64_t pid_namespace();
/// It differs between machines, and after each boot.
std::string boot_id();

}  // namespace shoal::comm
