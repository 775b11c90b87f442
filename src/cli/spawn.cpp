#include "cli/spawn.hpp"

#include <sys/prctl.h>

#include <csignal>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>

#include "cli/text.hpp"
#include "comm/os/limits.hpp"
#include "comm/os/procfs.hpp"

namespace shoal::cli {
namespace {

void set_number(const char* name, int value, bool overwrite = true) {
  setenv(name, std::to_string(value).c_str(), static_cast<int>(overwrite));
}

void set_job_environment(int ranks, int port) {
  set_number("WORLD_SIZE", ranks);
  set_number("LOCAL_WORLD_SIZE", ranks);
  setenv("MASTER_ADDR", "127.0.0.1", 1);
  set_number("MASTER_PORT", port);
  for (const char* name : {"TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_RESTART_COUNT"}) unsetenv(name);
  setenv("PYTHONUNBUFFERED", "1", 0);
}

void set_replacements(const std::vector<std::string>& parts) {
  if (parts.empty()) return;
  const char* autoload = std::getenv("TORCH_DEVICE_BACKEND_AUTOLOAD");
  if (autoload && std::strcmp(autoload, "1") != 0) {
    throw std::runtime_error(
        "--replace needs torch to load Shoal, which TORCH_DEVICE_BACKEND_AUTOLOAD forbids. Unset it.");
  }
  setenv("SHOAL_REPLACE", join(parts, ",").c_str(), 1);
}

/// In a forked child. Returns only if the program cannot be run, with errno set.
void execute(std::vector<std::string> command) {
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  // `shoal` means this very program, whether or not it is on the path.
  const std::string self = command[0] == "shoal" ? comm::own_program() : "";
  execvp(self.empty() ? arguments[0] : self.c_str(), arguments.data());
}

[[noreturn]] void refuse_program(const std::string& program, int error) {
  throw std::runtime_error("cannot start " + program + ": " + std::strerror(error) +
                           (program.ends_with(".py") ? ". To run a script, write `python " + program + "`." : ""));
}

}  // namespace

Spawner::Spawner(const RunOptions& options, Relay& relay)
    : options_(options), relay_(relay), cores_(usable_cores()), quota_(comm::core_quota()) {
  set_job_environment(options.ranks, store_.port);
  set_replacements(options.replace);
}

pid_t Spawner::start(std::optional<int> rank, std::int64_t writer) {
  const Descriptor nothing(checked(open("/dev/null", O_RDONLY | O_CLOEXEC), "cannot open /dev/null"));
  const pid_t supervisor = getpid();
  const CoreShare share = share_of_cores(cores_, quota_, rank.value_or(0), options_.ranks);
  relay_.label(writer, rank);
  // Rank 0 keeps its terminal.
  const bool direct = rank == 0 && isatty(STDOUT_FILENO) != 0;
  const Descriptor output = direct ? Descriptor() : relay_.open(STDOUT_FILENO, writer);
  const Descriptor errors = relay_.open(STDERR_FILENO, writer);
  Pipe failure;
  const pid_t process = checked(fork(), "cannot fork");
  if (process == 0) {
    setsid();
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != supervisor) _exit(1);
    if (rank != 0) dup2(nothing.get(), STDIN_FILENO);
    if (output) dup2(output.get(), STDOUT_FILENO);
    dup2(errors.get(), STDERR_FILENO);
    if (rank && share.cpus && !options_.no_bind) sched_setaffinity(0, sizeof(cpu_set_t), &*share.cpus);
    for (const char* name : {"RANK", "LOCAL_RANK"}) rank ? set_number(name, *rank) : void(unsetenv(name));
    set_number("OMP_NUM_THREADS", share.threads, /*overwrite=*/false);
    execute(options_.command);
    const int error = errno;
    _exit(write(failure.writer.get(), &error, sizeof error) < 0 ? 1 : 127);
  }
  failure.writer = {};
  int error = 0;
  if (read(failure.reader.get(), &error, sizeof error) > 0) refuse_program(options_.command[0], error);
  return process;
}

void Spawner::bind(pid_t process, int rank) const {
  const CoreShare share = share_of_cores(cores_, quota_, rank, options_.ranks);
  if (!share.cpus || options_.no_bind) return;
  for (const pid_t thread : comm::threads_of(process)) sched_setaffinity(thread, sizeof(cpu_set_t), &*share.cpus);
}

}  // namespace shoal::cli
