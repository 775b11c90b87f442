#include "comm/net/messaging/frame_writer.hpp"

#include <algorithm>
#include <utility>

#include "comm/net/messaging/pieces.hpp"
#include "comm/os/sleep.hpp"

namespace shoal::comm {
namespace {

constexpr std::size_t kMostHeaderBytes = 16384;
// A borrowed frame is read from the caller's memory even after its send has been given up, when the caller may have
// changed it. So a message's last bytes have a frame of their own, which is not lent and which waits for the others.
constexpr std::uint64_t kUnlentBytes = 64;
constexpr std::uint64_t kLeastLentMessage = 65536;

}  // namespace

void FrameWriter::attach(std::shared_ptr<Connection> main, const std::string& greeting) {
  streams_.set_main(std::move(main));
  prefix_.replace(0, std::exchange(greeting_, greeting.size()), greeting);
  failed_ = false;
}

void FrameWriter::withdraw(Transfer& send) {
  if (!current_ || current_->send != &send) {
    sends_.withdraw(send);
    std::erase_if(leaving_, [&](const Leaving& each) { return each.send == &send; });
    return;
  }
  send.cursor.walk(std::exchange(frame_left_, 0),
                   [&](const Extent& extent) { prefix_.append(reinterpret_cast<char*>(extent.data), extent.bytes); });
  in_frame_ = false;
  current_.reset();
}

void FrameWriter::write(Lock& lock) {
  if (!streams_.has_main() || failed_) return;
  write_frames(lock);
  if (sends_.awaits_replies()) {
    const std::vector<Reply> replies = unlocked(lock, [this] { return replies_.read(); });
    for (const Reply& reply : replies) sends_.hear(reply);
    if (!replies.empty()) write_frames(lock);
  }
  if (streams_.needs_flush() && !unlocked(lock, [this] { return streams_.flush(); })) failed_ = true;
  if (!failed_) end_sends();
}

bool FrameWriter::awaits_loan() const {
  if (!current_ || in_frame_) return false;
  const Transfer& send = *current_->send;
  return send.moved > 0 && send.envelope.bytes - send.moved <= kUnlentBytes && streams_.has_borrowed();
}

/// Puts the next headers in the prefix. Returns whether a payload follows them.
bool FrameWriter::begin_frame(Lock& lock) {
  const auto add = [this](FrameHeader header) {
    header.next_stream = static_cast<std::uint16_t>(next_stream_);
    prefix_.append(reinterpret_cast<const char*>(&header), sizeof header);
  };
  while (!current_) {
    const auto next = prefix_.size() < kMostHeaderBytes ? sends_.take() : std::nullopt;
    if (!next) return false;
    if (next->kind == FrameHeader::Kind::Offer) {
      add({.envelope = next->send->envelope, .kind = next->kind, .ticket = next->send->ticket});
    } else {
      current_ = next;
    }
  }
  if (awaits_loan()) return false;
  const Transfer& send = *current_->send;
  const std::uint64_t left = send.envelope.bytes - send.moved;
  lending_ = send.envelope.bytes >= kLeastLentMessage && left > kUnlentBytes && streams_[stream_].can_borrow();
  const Streams::Position position{send.envelope.bytes, send.moved, sends_.has_next()};
  const std::size_t bytes =
      std::min<std::uint64_t>(left - (lending_ ? kUnlentBytes : 0), streams_.frame_bytes(stream_, position));
  const std::optional<std::uint32_t> next = streams_.count_frame(stream_, position, bytes);
  next_stream_ = next ? *next : unlocked(lock, [&] { return streams_.choose(stream_, position, bytes); });
  add({send.envelope, send.moved, static_cast<std::uint32_t>(bytes), current_->kind, 0, send.ticket});
  frame_left_ = bytes;
  return true;
}

void FrameWriter::write_frames(Lock& lock) {
  // The bound keeps a fast receiver from starving this rank's own reads.
  for (std::size_t written = 0; !failed_ && written < FrameHeader::kMaxBytes;) {
    if (!in_frame_ && prefix_.empty()) stream_ = next_stream_;
    if (!in_frame_ && stream_ == next_stream_) in_frame_ = begin_frame(lock);
    Pieces pieces;
    pieces.add(prefix_.data(), prefix_.size());
    if (in_frame_) pieces.add(current_->send->cursor, frame_left_);
    if (pieces.bytes() == 0) return;
    const auto sent = unlocked(lock, [&] { return streams_.write(stream_, pieces.all(), in_frame_ && lending_); });
    failed_ = !sent;
    if (!sent) return;

    const std::size_t payload = *sent - std::min(*sent, prefix_.size());
    prefix_.erase(0, *sent - payload);
    if (in_frame_) {
      Transfer& send = *current_->send;
      send.cursor.skip(payload);
      send.advance(payload);
      frame_left_ -= payload;
      in_frame_ = !prefix_.empty() || frame_left_ > 0;
      if (!in_frame_ && send.moved == send.envelope.bytes) {
        current_.reset();
        if (streams_.holds_bytes()) {
          leaving_.push_back({&send, streams_.mark()});
        } else {
          send.end(Transfer::State::Done);
        }
      }
    }
    if (*sent < pieces.bytes()) return;
    written += *sent;
  }
}

void FrameWriter::end_sends() {
  for (; !leaving_.empty() && !streams_.holds_bytes_before(leaving_.front().mark); leaving_.pop_front())
    leaving_.front().send->end(Transfer::State::Done);
}

void FrameWriter::append_to(std::vector<pollfd>& descriptors) const {
  if (sends_.awaits_replies()) descriptors.push_back(replies_.to_poll());
  if (!streams_.has_main() || failed_) return;
  const bool writes = !prefix_.empty() || (current_ ? !awaits_loan() : sends_.has_next());
  streams_.append_to(descriptors,
                     writes ? std::optional(in_frame_ || !prefix_.empty() ? stream_ : next_stream_) : std::nullopt);
  // A transport may let go of bytes at any time, so these come after it has been asked to say when it next does.
  const bool can_end = !leaving_.empty() && !streams_.holds_bytes_before(leaving_.front().mark);
  if (can_end || (!writes && current_ && !awaits_loan())) descriptors.push_back(kReadyNow);
}

}  // namespace shoal::comm
