#include "comm/transport/helpers/handoff.hpp"

#include <algorithm>
#include <utility>

namespace shoal::comm {

Handoff::Handoff(std::shared_ptr<Connection> real, bool writes, std::size_t ring_bytes, const Bell& helpers_bell)
    : real_(std::move(real)),
      writes_(writes),
      ring_bytes_(ring_bytes),
      ring_(std::make_unique_for_overwrite<char[]>(ring_bytes)),  // NOLINT(*-avoid-c-arrays)
      helpers_bell_(helpers_bell) {}

std::span<char> Handoff::free_part() const {
  const std::size_t at = filled_ % ring_bytes_;
  return {&ring_[at], std::min<std::size_t>(ring_bytes_ - at, ring_bytes_ - (filled_ - emptied_))};
}

std::span<char> Handoff::full_part() const {
  const std::size_t at = emptied_ % ring_bytes_;
  return {&ring_[at], std::min<std::size_t>(ring_bytes_ - at, filled_ - emptied_)};
}

void Handoff::wake_helper() {
  if (helper_waits_.exchange(false)) helpers_bell_.ring();
}

std::optional<std::size_t> Handoff::write(std::span<const iovec> pieces) {
  if (ended_ || !writes_) return std::nullopt;
  IoCursor source(pieces);
  while (const std::size_t bytes = source.copy_to(free_part())) filled_ += bytes;
  if (source.passed() > 0) wake_helper();
  return source.passed();
}

std::optional<std::size_t> Handoff::read(std::span<const iovec> pieces) {
  if (writes_ || (ended_ && full_part().empty())) return std::nullopt;
  IoCursor destination(pieces);
  while (const std::size_t bytes = destination.copy_from(full_part())) emptied_ += bytes;
  if (destination.passed() > 0) wake_helper();
  return destination.passed();
}

pollfd Handoff::to_poll(bool reading, bool writing) {
  if (caller_was_rung_.exchange(false)) callers_bell_.silence();
  caller_waits_ = true;
  const bool is_ready = ended_ || (reading && !full_part().empty()) || (writing && !free_part().empty());
  return is_ready ? kReadyNow : callers_bell_.to_poll();
}

pollfd Handoff::to_poll_for_work() {
  if (ended_) return {-1, 0, 0};
  helper_waits_ = true;
  const bool has_work = !(writes_ ? full_part() : free_part()).empty();
  if (has_work) helper_waits_ = false;
  return real_->to_poll(has_work && !writes_, has_work && writes_);
}

bool Handoff::send_from_ring() {
  const std::span<char> part = full_part();
  const std::optional<std::size_t> taken = part.empty() ? 0 : write_some(*real_, {part.data(), part.size()});
  if (!taken || !real_->flush()) return false;
  emptied_ += *taken;
  const std::uint64_t unsent = std::min<std::uint64_t>(real_->held(), emptied_ - sent_);
  sent_ = emptied_ - unsent;
  return true;
}

bool Handoff::receive_into_ring() {
  const std::span<char> part = free_part();
  const std::optional<std::size_t> received = part.empty() ? 0 : read_some(*real_, part.data(), part.size());
  filled_ += received.value_or(0);
  return received.has_value();
}

void Handoff::work() {
  ended_ = !(writes_ ? send_from_ring() : receive_into_ring());
  if (!caller_waits_.exchange(false)) return;
  callers_bell_.ring();
  caller_was_rung_ = true;
}

}  // namespace shoal::comm
