#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "comm/os/sleep.hpp"
#include "comm/transport/connection.hpp"

namespace shoal::comm {

/// One direction of a connection, split between two threads by a ring of bytes. The *caller* uses this as it would the
/// connection. The *helper* moves bytes between the ring and the real one.
///
/// A side that is about to sleep says so first and then looks at the ring, and a side that has changed the ring then
/// looks whether the other sleeps. So neither misses the other.
class Handoff final : public Connection {
 public:
  /// `helpers_bell` wakes the helper.
  Handoff(std::shared_ptr<Connection> real, bool writes, std::size_t ring_bytes, const Bell& helpers_bell);

  std::optional<std::size_t> write(std::span<const iovec> pieces) override;
  std::optional<std::size_t> read(std::span<const iovec> pieces) override;
  std::size_t held() const override { return writes_ ? filled_ - sent_ : 0; }
  bool flush() override { return !ended_; }
  pollfd to_poll(bool reading, bool writing) override;
  bool is_forged() const override { return ended_ && real_->is_forged(); }
  const Descriptor* socket() const override { return socket_; }

  // For the helper.
  /// Fires when work() can move something.
  pollfd to_poll_for_work();
  /// Does a bounded amount.
  void work();

 private:
  /// The next stretch to fill or to empty, as far as it is in one piece.
  std::span<char> free_part() const;
  std::span<char> full_part() const;
  bool send_from_ring();
  bool receive_into_ring();
  void wake_helper();

  const std::shared_ptr<Connection> real_;  // The helper's alone, until `ended_`.
  const Descriptor* const socket_ = real_->socket();
  const bool writes_;
  const std::size_t ring_bytes_;
  const std::unique_ptr<char[]> ring_;  // NOLINT(*-avoid-c-arrays)
  const Bell& helpers_bell_;
  const Bell callers_bell_;

  // Totals of bytes. Those that were emptied from the ring count as sent once the real connection no longer holds them.
  std::atomic<std::uint64_t> filled_{0};
  std::atomic<std::uint64_t> emptied_{0};
  std::atomic<std::uint64_t> sent_{0};
  std::atomic<bool> ended_{false};
  std::atomic<bool> helper_waits_{false};
  std::atomic<bool> caller_waits_{false};
  std::atomic<bool> caller_was_rung_{false};
};

}  // namespace shoal::comm
