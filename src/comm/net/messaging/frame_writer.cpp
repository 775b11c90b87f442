#include "comm/net/messaging/frame_writer.hpp"

#include <algorithm>
#include <utility>

#include "comm/net/messaging/io_vectors.hpp"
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
  flows_.set_main(std::move(main));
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
  if (!flows_.has_main() || failed_) return;
  write_frames(lock);
  if (sends_.awaits_replies() && !replies_ended_ && read_replies(lock)) write_frames(lock);
  if (flows_.needs_flush() && !unlocked(lock, [this] { return flows_.flush(); })) failed_ = true;
  if (!failed_) end_sends();
}

bool FrameWriter::read_replies(Lock& lock) {
  replies_ended_ = !unlocked(lock, [this] { return replies_.receive(unparsed_replies_); });
  std::size_t parsed = 0;
  for (Reply reply; parsed + sizeof reply <= unparsed_replies_.size(); sends_.take_reply(reply))
    parsed += unparsed_replies_.copy(reinterpret_cast<char*>(&reply), sizeof reply, parsed);
  unparsed_replies_.erase(0, parsed);
  return parsed > 0;
}

bool FrameWriter::awaits_borrowed_frames() const {
  if (!current_ || in_frame_) return false;
  const Transfer& send = *current_->send;
  return send.moved > 0 && send.envelope.bytes - send.moved <= kUnlentBytes && flows_.has_borrowed();
}

/// Puts the next headers in the prefix. Returns whether a payload follows them.
bool FrameWriter::begin_frame(Lock& lock) {
  const auto add = [this](FrameHeader header) {
    header.next_flow = static_cast<std::uint16_t>(next_flow_);
    prefix_.append(reinterpret_cast<const char*>(&header), sizeof header);
  };
  while (!current_) {
    const auto next = prefix_.size() < kMostHeaderBytes ? sends_.take() : std::nullopt;
    if (!next) return false;
    if (next->kind == FrameHeader::Kind::RequestToSend) {
      add({.envelope = next->send->envelope, .kind = next->kind, .rendezvous = next->send->rendezvous});
    } else {
      current_ = next;
    }
  }
  if (awaits_borrowed_frames()) return false;
  const Transfer& send = *current_->send;
  const std::uint64_t left = send.envelope.bytes - send.moved;
  lending_ = send.envelope.bytes >= kLeastLentMessage && left > kUnlentBytes && flows_[flow_].can_borrow();
  const Flows::Position position{send.envelope.bytes, send.moved, sends_.has_next()};
  const std::size_t bytes =
      std::min<std::uint64_t>(left - (lending_ ? kUnlentBytes : 0), flows_.frame_bytes(flow_, position));
  const std::optional<std::uint32_t> next = flows_.count_frame(flow_, position, bytes);
  next_flow_ = next ? *next : unlocked(lock, [&] { return flows_.choose(flow_, position, bytes); });
  add({send.envelope, send.moved, static_cast<std::uint32_t>(bytes), current_->kind, 0, send.rendezvous});
  frame_left_ = bytes;
  return true;
}

void FrameWriter::write_frames(Lock& lock) {
  // The bound keeps a fast receiver from starving this rank's own reads.
  for (std::size_t written = 0; !failed_ && written < FrameHeader::kMaxBytes;) {
    if (!in_frame_ && prefix_.empty()) flow_ = next_flow_;
    if (!in_frame_ && flow_ == next_flow_) in_frame_ = begin_frame(lock);
    IoVectors pieces;
    pieces.add(prefix_.data(), prefix_.size());
    if (in_frame_) pieces.add(current_->send->cursor, frame_left_);
    if (pieces.bytes() == 0) return;
    const auto sent = unlocked(lock, [&] { return flows_.write(flow_, pieces.all(), in_frame_ && lending_); });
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
        if (flows_.holds_bytes()) {
          leaving_.push_back({&send, flows_.mark()});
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
  for (; !leaving_.empty() && !flows_.holds_bytes_before(leaving_.front().mark); leaving_.pop_front())
    leaving_.front().send->end(Transfer::State::Done);
}

void FrameWriter::append_to(std::vector<pollfd>& descriptors) const {
  if (sends_.awaits_replies() && !replies_ended_) descriptors.push_back(replies_.to_poll());
  if (!flows_.has_main() || failed_) return;
  const bool writes = !prefix_.empty() || (current_ ? !awaits_borrowed_frames() : sends_.has_next());
  flows_.append_to(descriptors,
                   writes ? std::optional(in_frame_ || !prefix_.empty() ? flow_ : next_flow_) : std::nullopt);
  // A transport may let go of bytes at any time, so these come after it has been asked to say when it next does.
  const bool can_end = !leaving_.empty() && !flows_.holds_bytes_before(leaving_.front().mark);
  if (can_end || (!writes && current_ && !awaits_borrowed_frames())) descriptors.push_back(kReadyNow);
}

}  // namespace shoal::comm
