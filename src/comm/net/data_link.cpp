#include "comm/net/data_link.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "comm/os/socket.hpp"

namespace shoal::comm {
namespace {

// A header and a small payload arrive in one read. The rest of a large payload goes straight to its destination.
constexpr std::size_t kReadBufferBytes = 16384;

struct Pieces {
  std::array<iovec, 64> items;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  std::size_t count = 0;

  void add(void* data, std::size_t bytes) {
    if (bytes > 0) items[count++] = {data, bytes};
  }
  void add(Cursor cursor, std::size_t bytes) {
    while (bytes > 0 && count < items.size()) {
      const Extent extent = cursor.take(bytes);
      add(extent.data, extent.bytes);
      bytes -= extent.bytes;
    }
  }
  std::span<const iovec> all() const { return {items.data(), count}; }
};

}  // namespace

void DataLink::add_socket(Descriptor socket, std::string greeting) {
  if (sockets_.size() == 2) return;
  if (sockets_.empty()) prefix_ = std::move(greeting);
  sockets_.push_back(std::move(socket));
  buffer_.resize(kReadBufferBytes);
}

int DataLink::open_sockets() const {
  return static_cast<int>(std::ranges::count_if(sockets_, [](const Descriptor& socket) { return bool(socket); }));
}

void DataLink::withdraw(Transfer& send) {
  if (!current_ || current_->send != &send) {
    sends_.withdraw(send);
    return;
  }
  send.cursor.walk(frame_left_, [&](const Extent& e) { prefix_.append(reinterpret_cast<char*>(e.data), e.bytes); });
  in_frame_ = false;
  current_.reset();
}

void DataLink::write() {
  write_frames();
  if (sends_.awaits_replies() && replies_.read([this](const Reply& reply) { sends_.hear(reply); })) write_frames();
}

/// Puts the next headers in the prefix. Returns whether a payload follows them.
bool DataLink::begin_frame() {
  const auto add = [this](const FrameHeader& header) {
    prefix_.append(reinterpret_cast<const char*>(&header), sizeof header);
  };
  while (!current_) {
    const auto next = prefix_.size() < kReadBufferBytes ? sends_.take() : std::nullopt;
    if (!next) return false;
    if (next->kind == FrameHeader::Kind::Offer) {
      add({.envelope = next->send->envelope, .kind = next->kind, .ticket = next->send->ticket});
    } else {
      current_ = next;
    }
  }
  const Transfer& send = *current_->send;
  frame_left_ = std::min<std::uint64_t>(send.envelope.bytes - send.moved, FrameHeader::kMaxBytes);
  add({send.envelope, send.moved, static_cast<std::uint32_t>(frame_left_), current_->kind, send.ticket});
  return true;
}

void DataLink::write_frames() {
  while (!sockets_.empty() && !write_failed_) {
    in_frame_ = in_frame_ || begin_frame();
    Pieces pieces;
    pieces.add(prefix_.data(), prefix_.size());
    if (current_) pieces.add(current_->send->cursor, frame_left_);
    if (pieces.count == 0) return;
    const auto sent = send_some(sockets_.front(), pieces.all());
    write_failed_ = !sent;
    if (!sent) return;

    const std::size_t payload = *sent - std::min(*sent, prefix_.size());
    prefix_.erase(0, *sent - payload);
    if (!current_) return;
    Transfer& send = *current_->send;
    send.cursor.skip(payload);
    send.advance(payload);
    frame_left_ -= payload;
    in_frame_ = !prefix_.empty() || frame_left_ > 0;
    if (in_frame_ || send.moved < send.envelope.bytes) return;
    current_.reset();
    send.end(Transfer::State::Done);
  }
}

void DataLink::read(int peer, Mailroom& mailroom) {
  // The bound keeps a fast sender from starving this rank's own writes.
  const std::uint64_t enough = bytes_read_ + FrameHeader::kMaxBytes;
  while (mailroom.wants(peer)) {
    if (!unparsed_.empty()) {
      if (mailroom.feed(peer, unparsed_)) continue;
      unparsed_ = {};
      sockets_[speaking_] = {};
    }
    if (bytes_read_ >= enough) return;
    const bool received = speaking_ >= 0 ? read_socket(speaking_, peer, mailroom)
                                         : read_socket(0, peer, mailroom) || read_socket(1, peer, mailroom);
    if (!received) return;
  }
}

bool DataLink::read_socket(std::size_t index, int peer, Mailroom& mailroom) {
  if (index >= sockets_.size() || !sockets_[index]) return false;
  const Mailroom::Window window = mailroom.window(peer);
  Pieces pieces;
  pieces.add(window.cursor, window.bytes);
  const auto received = window.bytes > 0 ? receive_some(sockets_[index], pieces.all())
                                         : receive_some(sockets_[index], buffer_.data(), buffer_.size());
  if (!received) sockets_[index] = {};
  if (received.value_or(0) == 0) return false;
  speaking_ = static_cast<int>(index);
  bytes_read_ += *received;
  if (window.bytes > 0) {
    mailroom.filled(peer, *received);
  } else {
    unparsed_ = std::span(buffer_).first(*received);
  }
  return true;
}

void DataLink::append_to(std::vector<pollfd>& descriptors, bool reading) const {
  if (sends_.awaits_replies()) descriptors.push_back(replies_.to_poll());
  for (int index = 0; index < std::ssize(sockets_); ++index) {
    const bool writes = index == 0 && (current_ || sends_.has_next() || !prefix_.empty()) && !write_failed_;
    const bool reads = reading && (speaking_ < 0 || speaking_ == index);
    const auto events = static_cast<short>((writes ? POLLOUT : 0) | (reads ? POLLIN : 0));
    if (events != 0) descriptors.push_back({sockets_[index].get(), events, 0});
  }
}

bool DataLink::is_broken() const {
  if (write_failed_) return true;
  if (speaking_ >= 0) return !sockets_[speaking_];
  return !sockets_.empty() && open_sockets() == 0;
}

void DataLink::drain() {
  for (const Descriptor& socket : sockets_) {
    for (int reads = 0; socket && reads < 1024; ++reads) {
      if (receive_some(socket, buffer_.data(), buffer_.size()).value_or(0) == 0) break;
    }
  }
}

}  // namespace shoal::comm
