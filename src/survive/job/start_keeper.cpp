#include "survive/job/start_keeper.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <filesystem>
#include <string>
#include <system_error>

#include "comm/os/procfs.hpp"

namespace shoal::survival {

void start_keeper(const Descriptor& listener, pid_t launcher) {
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(&start_keeper), &library);
  std::string program = std::filesystem::path(library.dli_fname).replace_filename("shoal-keeper");
  std::string watched = std::to_string(launcher);
  const std::array<char*, 3> arguments{program.data(), watched.data(), nullptr};
  // It must hold none of the rank's pipes and sockets, whose other ends wait for them to close.
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, listener.get(), STDIN_FILENO);
  for (const int open : comm::open_descriptors()) {
    if (open != STDIN_FILENO) posix_spawn_file_actions_addclose(&actions, open);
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

}  // namespace shoal::survival
