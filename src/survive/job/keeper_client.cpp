#include "survive/job/keeper_client.hpp"

#include <poll.h>

#include <csignal>
#include <cstdio>
#include <stdexcept>
#include <thread>
#include <utility>

#include "backend/recovery.hpp"
#include "comm/text.hpp"
#include "survive/job/start_keeper.hpp"

namespace shoal::survival {
namespace {

constexpr const char* kKeeperEnded = "this host's keeper has ended";

[[noreturn]] void end_job(const std::string& why) {
  TORCH_CHECK_WITH(DistBackendError, false, "shoal: the job cannot go on: ", why, ".");
}

protocol::Welcome require(const std::optional<protocol::Welcome>& welcome) {
  if (!welcome) end_job(kKeeperEnded);
  return *welcome;
}

template <typename... Kinds>
bool is_any_of(const protocol::Message& message) {
  return (std::holds_alternative<Kinds>(message) || ...);
}

bool is_readable(const Descriptor& socket, std::chrono::milliseconds timeout) {
  pollfd polled{socket.get(), POLLIN, 0};
  return !socket || poll(&polled, 1, static_cast<int>(timeout.count())) > 0;
}

}  // namespace

void report_busy(const std::vector<int>& ranks) {
  std::fprintf(stderr, "shoal: the ranks that have finished the function are waiting for %s\n",
               comm::ranks_text(ranks).c_str());
}

KeeperClient::KeeperClient(std::string address, Descriptor socket, protocol::Hello hello)
    : address_(std::move(address)), hello_(std::move(hello)), rank_(hello_.member), socket_(std::move(socket)) {
  welcome_ = require(greet());
}

KeeperClient::KeeperClient(std::string address, pid_t launcher, protocol::Hello hello)
    : address_(std::move(address)), launcher_(launcher), hello_(std::move(hello)), rank_(hello_.member) {
  dial_or_start();
  welcome_ = require(greet());
}

bool KeeperClient::dial_or_start() {
  constexpr int kAttempts = 500;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    socket_ = protocol::dial(address_);
    if (socket_) return false;
    if (const Descriptor listener = protocol::listen_on(address_)) {
      // Connected first, or the keeper might find that it has no ranks.
      socket_ = protocol::dial(address_);
      start_keeper(listener, launcher_.value_or(0));
      return true;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  throw std::runtime_error("another user's process has the address of this job's keeper, " + address_);
}

std::optional<protocol::Welcome> KeeperClient::greet() {
  protocol::send(socket_, hello_);
  await(socket_);
  const std::optional<protocol::Message> answer = protocol::receive(socket_);
  if (!answer) return std::nullopt;
  keeper_process_ = std::get<protocol::Welcome>(*answer).process;
  return std::get<protocol::Welcome>(*answer);
}

bool KeeperClient::replace_keeper() try {
  if (launcher_ != 0 && unique_name_of(launcher_.value_or(0)).empty()) return false;
  bool has_started = dial_or_start();
  // A process that ends closes its sockets in any order, so that may have reached the old keeper's listener.
  if (!greet()) {
    has_started = dial_or_start();
    require(greet());
  }
  resume_.rank = rank_;
  protocol::send(socket_, resume_);
  for (const auto& each : held_files_) {
    if (const std::shared_ptr<HeldFilesClient> files = each.lock()) files->reconnect();
  }
  if (unanswered_) protocol::send(socket_, *unanswered_);
  awaits_pong_ = false;
  if (has_started) std::fprintf(stderr, "shoal: %s, and rank %d has started another\n", kKeeperEnded, rank_.load());
  return true;
} catch (const std::exception& error) {
  std::fprintf(stderr, "shoal: %s, so the job will not survive a death: %s\n", kKeeperEnded, error.what());
  return false;
}

// Waits add up their turns, since a clock would also count the time for which the whole job was suspended.
void KeeperClient::await(const Descriptor& socket) const {
  for (auto silence = backend::kSignalPoll; !is_readable(socket, backend::kSignalPoll);) {
    backend::check_signals();
    check_patience(silence += backend::kSignalPoll);
  }
}

void KeeperClient::check_patience(std::chrono::milliseconds silence) const {
  if (silence <= backend::latest_timeout()) return;
  const std::string whose = rank_ == kNoMember ? "a spare" : comm::rank_text(rank_);
  end_job(c10::str("the keeper of the host of ", whose,
                   keeper_process_ == 0 ? "" : c10::str(", process ", keeper_process_.load(), ","),
                   " has not answered for ", std::chrono::round<std::chrono::seconds>(silence).count(), " s"));
}

std::shared_ptr<HeldFilesClient> KeeperClient::held_files(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  auto files = std::make_shared<HeldFilesClient>(address_, name, [this](const Descriptor& socket) { await(socket); });
  std::erase_if(held_files_, [](const auto& earlier) { return earlier.expired(); });
  held_files_.push_back(files);
  return files;
}

void KeeperClient::send(const protocol::Message& message) {
  const std::scoped_lock lock(mutex_);
  if (is_any_of<protocol::Arrive, protocol::Suspect>(message)) unanswered_ = message;
  protocol::send(socket_, message);
}

void KeeperClient::give_up(const std::string& why) {
  send(protocol::Leave{why});
  end_job(why);
}

void KeeperClient::take_rank(int rank, std::vector<int> neighbours) {
  const std::scoped_lock lock(mutex_);
  rank_ = rank;
  resume_ = {rank, std::move(neighbours), /*is_guarded=*/true};
  protocol::send(socket_, protocol::NewRank{rank});
}

std::optional<protocol::Message> KeeperClient::listen(std::chrono::milliseconds timeout) {
  if (!is_readable(socket_, timeout)) return std::nullopt;
  const std::optional<protocol::Message> received = protocol::receive(socket_);
  if (!received && !launcher_) raise(SIGKILL);
  const std::scoped_lock lock(mutex_);
  if (!received && replace_keeper()) return std::nullopt;
  has_ended_ = !received;
  const protocol::Message message = received.value_or(protocol::Stop{kKeeperEnded});

  if (is_any_of<protocol::Ping>(message)) protocol::send(socket_, protocol::Pong{});
  if (is_any_of<protocol::Pong>(message)) awaits_pong_ = false;
  if (const auto* busy = std::get_if<protocol::Busy>(&message)) report_busy(busy->ranks);
  if (is_any_of<protocol::Ping, protocol::Pong, protocol::Busy>(message)) return std::nullopt;

  if (!is_any_of<protocol::Alarm>(message)) unanswered_.reset();
  if (is_any_of<protocol::Done>(message)) resume_.is_guarded = false;
  // Only a stop outlasts the next membership.
  if (is_any_of<protocol::Proceed>(message)) std::erase_if(queue_, is_any_of<protocol::Alarm>);
  heard_.notify_one();
  return queue_.emplace_back(message);
}

protocol::Message KeeperClient::take(bool wants_alarm) {
  constexpr std::chrono::seconds kBetweenPings{1};
  for (std::chrono::milliseconds silence{};; backend::check_signals()) {
    std::unique_lock lock(mutex_);
    heard_.wait_for(lock, backend::kSignalPoll, [&] { return !queue_.empty(); });
    while (!queue_.empty()) {
      protocol::Message message = queue_.front();
      if (!is_any_of<protocol::Stop>(message)) queue_.pop_front();
      if (wants_alarm || !is_any_of<protocol::Alarm>(message)) return message;
    }
    silence += backend::kSignalPoll;
    if (awaits_pong_) {
      check_patience(silence);
    } else if (silence >= kBetweenPings) {
      awaits_pong_ = protocol::send(socket_, protocol::Ping{});
      silence = {};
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
