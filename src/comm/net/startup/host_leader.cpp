#include "comm/net/startup/host_leader.hpp"

#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <system_error>

#include "comm/hash.hpp"
#include "comm/os/memory.hpp"
#include "comm/os/socket.hpp"

namespace shoal::comm {

HostLeaderSearch::HostLeaderSearch(const Settings& settings, std::uint64_t job)
    : settings_(settings),
      name_("shoal-" + std::to_string(job) + "-host-" +
            std::to_string(Hash().add(settings.host).add(geteuid()).value())) {
  if (settings.transport == Transport::Tcp) leader_ = settings.rank;
  advance();
}

void HostLeaderSearch::advance() {
  try {
    if (!done() && !call_) become_leader_or_call();
    if (!done() && call_) read_reply();
  } catch (const std::system_error& error) {
    obstacle_ = error.what();
    leader_ = settings_.rank;
    call_ = {};
  }
  while (listener_) {
    const Descriptor caller = accept_from(listener_);
    if (!caller) break;
    send_some(caller, "+", 1, &file_);
  }
}

void HostLeaderSearch::append_to(std::vector<pollfd>& descriptors) const {
  descriptors.push_back({listener_ ? listener_.get() : call_.get(), POLLIN, 0});
}

void HostLeaderSearch::become_leader_or_call() {
  if (!file_) {
    // As large as a rank's share of a group's staging memory, so that a limit on its size shows here.
    file_ = make_memory_file("shoal-probe", 4 * settings_.chunk_bytes);
    std::memcpy(Mapping::of(file_)->data(), &settings_.rank, sizeof settings_.rank);
  }
  listener_ = listen_local(name_);
  if (listener_) {
    leader_ = settings_.rank;
    return;
  }
  if (errno != EADDRINUSE) throw_errno("listening on a local socket");
  call_ = dial_local(name_);
  // A refusal is normal for the moment between the leader's bind and its listen.
  constexpr int kMaxRefusals = 500;
  if (!call_ && (errno == EACCES || ++refusals_ > kMaxRefusals)) throw_errno("calling another rank's local socket");
}

void HostLeaderSearch::read_reply() {
  char byte = 0;
  Descriptor file;
  const auto received = receive_some(call_, &byte, 1, file);
  if (received == 0) return;
  call_ = {};
  if (!received) return;  // The leader gave up its attempt to join, so the place is free again.
  if (!file) throw std::system_error(EMFILE, std::generic_category(), "receiving a memory file");
  std::memcpy(&leader_, Mapping::of(file)->data(), sizeof leader_);
}

}  // namespace shoal::comm
