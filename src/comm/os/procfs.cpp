#include "comm/os/procfs.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <filesystem>
#include <fstream>
#include <sstream>

namespace shoal::comm {
namespace {

std::string proc_path(pid_t process, const char* name) { return "/proc/" + std::to_string(process) + "/" + name; }

std::vector<std::string> read_strings(const std::string& path) {
  std::vector<std::string> strings;
  std::ifstream file(path);
  for (std::string each; std::getline(file, each, '\0');) strings.push_back(each);
  return strings;
}

std::vector<int> numbered_entries(const std::string& folder) {
  std::vector<int> numbers;
  std::error_code gone;
  for (std::filesystem::directory_iterator entry(folder, gone), end; entry != end; entry.increment(gone)) {
    if (int number = 0; std::istringstream(entry->path().filename()) >> number) numbers.push_back(number);
  }
  return numbers;
}

}  // namespace

std::optional<ProcessStatus> status_of(pid_t process) {
  const std::vector<std::string> text = read_strings(proc_path(process, "stat"));
  if (text.empty()) return std::nullopt;
  // The fields follow the program's name, which is in parentheses and may hold any character.
  std::istringstream fields(text[0].substr(text[0].rfind(')') + 1));
  ProcessStatus status{process};
  std::string word;
  fields >> word;
  status.is_zombie = word == "Z";
  fields >> status.parent >> status.group >> word >> status.terminal;
  constexpr int kFieldsBeforeStartTime = 14;
  for (int field = 0; field < kFieldsBeforeStartTime; ++field) fields >> word;
  return fields >> status.start_time ? std::optional(status) : std::nullopt;
}

std::vector<ProcessStatus> ancestry_of(pid_t process) {
  constexpr std::size_t kMostAncestors = 256;
  std::vector<ProcessStatus> line;
  for (auto next = status_of(process); next && line.size() < kMostAncestors; next = status_of(line.back().parent)) {
    line.push_back(*next);
  }
  return line;
}

std::vector<std::string> arguments_of(pid_t process) { return read_strings(proc_path(process, "cmdline")); }

std::vector<std::string> environment_of(pid_t process) { return read_strings(proc_path(process, "environ")); }

std::vector<pid_t> threads_of(pid_t process) { return numbered_entries(proc_path(process, "task")); }

std::vector<pid_t> all_processes() { return numbered_entries("/proc"); }

std::vector<int> open_descriptors() {
  std::vector<int> numbers = numbered_entries("/proc/self/fd");
  // One was the listing's own.
  std::erase_if(numbers, [](int number) { return fcntl(number, F_GETFD) < 0; });
  return numbers;
}

std::string own_program() {
  std::error_code unknown;
  return std::filesystem::read_symlink("/proc/self/exe", unknown);
}

std::uint64_t pid_namespace() {
  struct stat facts {};
  stat("/proc/self/ns/pid", &facts);
  return facts.st_ino;
}

std::string boot_id() {
  std::string id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  return id;
}

}  // namespace shoal::comm
