#include "survive/job/keeper_client.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <filesystem>
#include <stdexcept>
#include <system_error>
#include <thread>
#include <utility>

#include "backend/recovery.hpp"
#include "comm/os/procfs.hpp"

namespace shoal::survival {
namespace {

constexpr const char* kKeeperEnded = "this host's keeper has ended";

void start_keeper(const Descriptor& listener, pid_t launcher) {
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(&dial_or_start_keeper), &library);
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

bool is_alarm(const protocol::Message& message) { return std::holds_alternative<protocol::Alarm>(message); }

}  // namespace

Descriptor dial_or_start_keeper(const std::string& address, pid_t launcher) {
  constexpr int kAttempts = 500;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    if (Descriptor socket = protocol::dial(address)) return socket;
    if (const Descriptor listener = protocol::listen_on(address)) {
      // Connected first, or the keeper might find that it has no ranks.
      Descriptor socket = protocol::dial(address);
      start_keeper(listener, launcher);
      return socket;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  throw std::runtime_error("another user's process has the address of this job's keeper, " + address);
}

KeeperClient::KeeperClient(std::string address, Descriptor socket, const protocol::Hello& hello, bool dies_with_keeper)
    : address_(std::move(address)), socket_(std::move(socket)), dies_with_keeper_(dies_with_keeper) {
  send(hello);
  const std::optional<protocol::Message> answer = protocol::receive(socket_);
  if (!answer) give_up(kKeeperEnded);
  welcome_ = std::get<protocol::Welcome>(*answer);
}

void KeeperClient::give_up(const std::string& why) const {
  send(protocol::Leave{why});
  TORCH_CHECK_WITH(DistBackendError, false, "shoal: the job cannot go on: ", why, ".");
}

std::optional<protocol::Message> KeeperClient::listen(std::chrono::milliseconds timeout) {
  pollfd polled{socket_.get(), POLLIN, 0};
  if (poll(&polled, 1, static_cast<int>(timeout.count())) <= 0) return std::nullopt;
  const std::optional<protocol::Message> message = protocol::receive(socket_);
  has_ended_ = !message;
  if (has_ended_ && dies_with_keeper_) raise(SIGKILL);
  const std::scoped_lock lock(mutex_);
  // Only a stop outlasts the next membership.
  if (message && std::holds_alternative<protocol::Proceed>(*message)) std::erase_if(queue_, is_alarm);
  heard_.notify_one();
  return queue_.emplace_back(message.value_or(protocol::Stop{kKeeperEnded}));
}

protocol::Message KeeperClient::take(bool wants_alarm) {
  for (;; backend::check_signals()) {
    std::unique_lock lock(mutex_);
    heard_.wait_for(lock, backend::kSignalPoll, [&] { return !queue_.empty(); });
    while (!queue_.empty()) {
      protocol::Message message = queue_.front();
      if (!std::holds_alternative<protocol::Stop>(message)) queue_.pop_front();
      if (wants_alarm || !is_alarm(message)) return message;
    }
  }
}

bool KeeperClient::has_news() {
  const std::scoped_lock lock(mutex_);
  return !queue_.empty();
}

std::optional<std::string> KeeperClient::stop_reason() {
  const std::scoped_lock lock(mutex_);
  for (const protocol::Message& message : queue_) {
    if (const auto* stop = std::get_if<protocol::Stop>(&message)) return stop->why;
  }
  return std::nullopt;
}

}  // namespace shoal::survival
