#include "comm/net/messaging/frame_reader.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "comm/net/messaging/io_vectors.hpp"
#include "comm/os/sleep.hpp"
#include "comm/os/socket.hpp"

namespace shoal::comm {
namespace {

// A header and a small payload arrive in one read. The rest of a large payload goes straight to its destination.
constexpr std::size_t kReadBufferBytes = 16384;

}  // namespace

void FrameReader::add_flow(std::uint32_t flow, std::shared_ptr<Connection> connection) {
  // The flows that are not being read must go on arriving.
  const auto widen = [](const Connection& each) {
    if (const Descriptor* socket = each.socket()) make_room_to_receive(*socket, FrameHeader::kMaxBytes);
  };
  widen(*connection);
  for (const Input& main : mains_) widen(*main.connection);
  flows_[flow] = {std::move(connection)};
}

int FrameReader::connections() const {
  return static_cast<int>(std::ranges::count(mains_, false, &Input::ended) + std::ssize(flows_));
}

FrameReader::Input* FrameReader::current() {
  if (flow_ == 0) return &mains_[speaking_];
  const auto found = flows_.find(flow_);
  return found != flows_.end() ? &found->second : nullptr;
}

void FrameReader::read(int peer, Matcher& matcher, Lock& lock) {
  for (int index = 0; speaking_ < 0 && index < std::ssize(mains_) && matcher.wants(peer); ++index) {
    if (!mains_[index].ended && fill(mains_[index], peer, matcher, lock) > 0) speaking_ = index;
    ended_ = std::ranges::all_of(mains_, &Input::ended);
  }
  // The bound keeps a fast sender from starving this rank's own writes.
  for (std::size_t total = 0; speaking_ >= 0 && !ended_ && matcher.wants(peer);) {
    Input* input = current();
    if (input && !input->unparsed.empty()) {
      ended_ = !matcher.feed(peer, input->unparsed);
    } else {
      const bool reads = input && total < FrameHeader::kMaxBytes;
      const std::size_t received = reads ? fill(*input, peer, matcher, lock) : 0;
      ended_ = !input || input->ended;
      if (received == 0) return;
      total += received;
    }
    flow_ = matcher.flow_from(peer);
  }
}

std::size_t FrameReader::fill(Input& input, int peer, Matcher& matcher, Lock& lock) {
  const Matcher::Window window = matcher.window(peer);
  input.buffer.resize(kReadBufferBytes);
  IoVectors pieces;
  pieces.add(window.cursor, window.bytes);
  if (window.bytes == 0) pieces.add(input.buffer.data(), input.buffer.size());
  const auto received = unlocked(lock, [&] { return input.connection->read(pieces.all()); });
  input.ended = !received;
  forged_ = forged_ || (input.ended && input.connection->is_forged());
  if (received.value_or(0) == 0) return 0;
  if (window.bytes > 0) {
    matcher.filled(peer, *received);
  } else {
    input.unparsed = std::span(input.buffer).first(*received);
  }
  return *received;
}

void FrameReader::append_to(std::vector<pollfd>& descriptors) const {
  const auto add = [&](const Input& input) {
    if (!input.ended)
      descriptors.push_back(input.unparsed.empty() ? input.connection->to_poll(true, false) : kReadyNow);
  };
  if (ended_) return;
  if (speaking_ < 0) {
    std::ranges::for_each(mains_, add);
  } else if (flow_ == 0) {
    add(mains_[speaking_]);
  } else if (const auto found = flows_.find(flow_); found != flows_.end()) {
    add(found->second);
  }
}

void FrameReader::drain() {
  std::array<std::byte, kReadBufferBytes> dropped;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  for (const Input& main : mains_) {
    for (int reads = 0; reads < 1024; ++reads) {
      if (read_some(*main.connection, dropped.data(), dropped.size()).value_or(0) == 0) break;
    }
  }
}

}  // namespace shoal::comm
