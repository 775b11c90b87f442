#include "survive/job/keeper_link.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <stdexcept>
#include <system_error>
#include <thread>
#include <utility>

#include "shoal/backend/group.hpp"
#include "survive/keeper/shelf.hpp"

namespace shoal::survival {
namespace {

constexpr const char* kTorchrunMark = "TORCHELASTIC_RESTART_COUNT";

std::string environment_value(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

bool was_started_with(pid_t process, const std::string& entry) {
  std::ifstream environment("/proc/" + std::to_string(process) + "/environ");
  for (std::string found; std::getline(environment, found, '\0');) {
    if (found == entry) return true;
  }
  return false;
}

/// A rank may be the child of a wrapper script, which has the rank's variables, as the agent does not.
pid_t find_agent() {
  const std::string mark = std::string(kTorchrunMark) + "=" + environment_value(kTorchrunMark);
  pid_t process = getppid();
  while (process > 1 && was_started_with(process, mark)) process = parent_of(process);
  return process;
}

void start_keeper(const Descriptor& listener, pid_t launcher) {
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(&reach_keeper), &library);
  std::string program = std::filesystem::path(library.dli_fname).replace_filename("shoal-keeper");
  std::string watched = std::to_string(launcher);
  const std::array<char*, 3> arguments{program.data(), watched.data(), nullptr};
  // It must hold none of the rank's pipes and sockets, whose other ends wait for them to close.
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, listener.get(), STDIN_FILENO);
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    if (const int open = std::stoi(entry.path().filename()); open > 0)
      posix_spawn_file_actions_addclose(&actions, open);
  }
  for (const int output : {STDOUT_FILENO, STDERR_FILENO}) {
    posix_spawn_file_actions_addopen(&actions, output, "/dev/null", O_WRONLY, 0);
  }
  pid_t child = 0;
  const int error = posix_spawn(&child, program.c_str(), &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::system_error(error, std::generic_category(), "cannot start " + program);
  while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) continue;
}

Descriptor dial_or_start(const std::string& address, pid_t launcher) {
  constexpr int kAttempts = 500;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    if (Descriptor line = dial(address)) return line;
    if (const Descriptor listener = listen_on(address)) {
      // Connected first, or the keeper might find that it has no ranks.
      Descriptor line = dial(address);
      start_keeper(listener, launcher);
      return line;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  throw std::runtime_error("another user's process has the address of this job's keeper, " + address);
}

}  // namespace

KeeperLink reach_keeper() {
  const std::string host = std::to_string(std::hash<std::string>()(environment_value("SHOAL_HOST")));
  if (!environment_value(kTorchrunMark).empty()) {
    const pid_t agent = find_agent();
    const std::string address = "agent/" + lifelong_name(agent) + "/" + host;
    return {Overseer::Torchrun, address, dial_or_start(address, agent)};
  }
  for (pid_t process = getppid(); process > 0; process = parent_of(process)) {
    const std::string address = launcher_address(process);
    if (Descriptor line = dial(address)) return {Overseer::ShoalRun, address, std::move(line)};
  }
  const Launch launch = read_launch();
  if (launch.size == 1) return {};
  // A job may outlive its store, whose address can then be another's.
  const auto store = open_store(launch, comm::GroupOptions().timeout);
  if (std::uint64_t job = 0; launch.rank == 0) {
    comm::fill_random(&job, sizeof job);
    store->set("job", std::to_string(job));
  }
  const std::string address = "job/" + store->get_to_str("job") + "/" + host;
  return {Overseer::Ranks, address, dial_or_start(address, 0)};
}

ShelfLink::ShelfLink(const std::string& address, std::string name) : line_(dial(address)), name_(std::move(name)) {}

bool ShelfLink::ask(const Message& request, std::span<const int> files) const {
  return send(line_, request, files) && receive(line_).has_value();
}

bool ShelfLink::hold(std::int64_t generation, std::span<const int> files) const {
  for (std::size_t first = 0; first < files.size(); first += kFilesInMessage) {
    const auto some = files.subspan(first, std::min(kFilesInMessage, files.size() - first));
    if (!ask(say(Say::Hold, name_, generation), some)) return false;
  }
  return true;
}

bool ShelfLink::release(std::uint64_t inode) const { return ask(say(Say::Release, inode)); }

bool ShelfLink::keep_only(std::int64_t generation) const { return ask(say(Say::Drop, name_, generation)); }

std::map<std::uint64_t, Descriptor> ShelfLink::list() const {
  std::map<std::uint64_t, Descriptor> files;
  send(line_, say(Say::List, name_));
  for (auto answer = receive(line_); answer && answer->kind == Say::Hold; answer = receive(line_)) {
    const std::uint64_t inode = inode_of(answer->files.at(0));
    files[inode] = std::move(answer->files[0]);
    comm::make_room_for_descriptors(1);
  }
  return files;
}

}  // namespace shoal::survival
