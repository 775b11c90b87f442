#include "comm/net/messaging/frame_reader.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "comm/net/messaging/pieces.hpp"
#include "comm/os/sleep.hpp"
#include "comm/os/socket.hpp"

namespace shoal::comm {
namespace {

// A header and a small payload arrive in one read. The rest of a large payload goes straight to its destination.
constexpr std::size_t kReadBufferBytes = 16384;

}  // namespace

void FrameReader::add_stream(std::uint32_t stream, std::shared_ptr<Connection> connection) {
  // The streams that are not being read must go on arriving.
  const auto widen = [](const Connection& each) {
    if (const Descriptor* socket = each.socket()) make_room_to_receive(*socket, FrameHeader::kMaxBytes);
  };
  widen(*connection);
  for (const Inlet& main : mains_) widen(*main.connection);
  streams_[stream] = {std::move(connection)};
}

int FrameReader::connections() const {
  return static_cast<int>(std::ranges::count(mains_, false, &Inlet::ended) + std::ssize(streams_));
}

FrameReader::Inlet* FrameReader::current() {
  if (stream_ == 0) return &mains_[speaking_];
  const auto found = streams_.find(stream_);
  return found != streams_.end() ? &found->second : nullptr;
}

void FrameReader::read(int peer, Mailroom& mailroom, Lock& lock) {
  for (int index = 0; speaking_ < 0 && index < std::ssize(mains_) && mailroom.wants(peer); ++index) {
    if (!mains_[index].ended && fill(mains_[index], peer, mailroom, lock) > 0) speaking_ = index;
    ended_ = std::ranges::all_of(mains_, &Inlet::ended);
  }
  // The bound keeps a fast sender from starving this rank's own writes.
  for (std::size_t total = 0; speaking_ >= 0 && !ended_ && mailroom.wants(peer);) {
    Inlet* inlet = current();
    if (inlet && !inlet->unparsed.empty()) {
      ended_ = !mailroom.feed(peer, inlet->unparsed);
    } else {
      const bool reads = inlet && total < FrameHeader::kMaxBytes;
      const std::size_t received = reads ? fill(*inlet, peer, mailroom, lock) : 0;
      ended_ = !inlet || inlet->ended;
      if (received == 0) return;
      total += received;
    }
    stream_ = mailroom.stream_from(peer);
  }
}

std::size_t FrameReader::fill(Inlet& inlet, int peer, Mailroom& mailroom, Lock& lock) {
  const Mailroom::Window window = mailroom.window(peer);
  inlet.buffer.resize(kReadBufferBytes);
  Pieces pieces;
  pieces.add(window.cursor, window.bytes);
  if (window.bytes == 0) pieces.add(inlet.buffer.data(), inlet.buffer.size());
  const auto received = unlocked(lock, [&] { return inlet.connection->read(pieces.all()); });
  inlet.ended = !received;
  forged_ = forged_ || (inlet.ended && inlet.connection->is_forged());
  if (received.value_or(0) == 0) return 0;
  if (window.bytes > 0) {
    mailroom.filled(peer, *received);
  } else {
    inlet.unparsed = std::span(inlet.buffer).first(*received);
  }
  return *received;
}

void FrameReader::append_to(std::vector<pollfd>& descriptors) const {
  const auto add = [&](const Inlet& inlet) {
    if (!inlet.ended)
      descriptors.push_back(inlet.unparsed.empty() ? inlet.connection->to_poll(true, false) : kReadyNow);
  };
  if (ended_) return;
  if (speaking_ < 0) {
    std::ranges::for_each(mains_, add);
  } else if (stream_ == 0) {
    add(mains_[speaking_]);
  } else if (const auto found = streams_.find(stream_); found != streams_.end()) {
    add(found->second);
  }
}

void FrameReader::drain() {
  std::array<std::byte, kReadBufferBytes> dropped;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  for (const Inlet& main : mains_) {
    for (int reads = 0; reads < 1024; ++reads) {
      if (read_some(*main.connection, dropped.data(), dropped.size()).value_or(0) == 0) break;
    }
  }
}

}  // namespace shoal::comm
