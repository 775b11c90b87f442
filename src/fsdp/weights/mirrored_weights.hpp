#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fsdp/runtime/context.hpp"
#include "fsdp/weights/resident_weights.hpp"

namespace shoal::fsdp {

/// Resident weights of a shard group that spans hosts. Each host has a whole copy, its *mirror*, in which its own
/// ranks' blocks lie in place and the other hosts' are as they were last sent.
///
/// Shards are written without notice, so each rank keeps a digest of every block as it sent it. A piece is *stale* if
/// any rank's block has another digest now.
class MirroredWeights final : public ResidentWeights {
 public:
  MirroredWeights(UnitState& unit, Context& context);

  /// A collective, and a barrier, for renewed units of one shard group. Starts the transfers of their stale pieces.
  static void update(std::span<MirroredWeights* const> mirrors, const std::string& label);

  bool holds_copy() const override { return true; }
  void renew() override;
  /// These wait for the unit's transfer.
  void make_present() override;
  void release(bool backward_follows) override;

  /// Units with lower turns are sent first.
  void set_turn(std::size_t turn) { turn_ = static_cast<std::int32_t>(turn); }
  /// For when something other than a transfer may have written this host's mirror. Makes every piece stale.
  void distrust();

 private:
  struct Stale {
    MirroredWeights* mirror = nullptr;
    /// All blocks of each stale piece.
    std::vector<at::Tensor> parts;
  };

  /// As one call.
  static void send(std::span<const Stale> units);
  void await_transfer();

  Context& context_;
  /// Of this rank's blocks: as last renewed, and as all hosts have them.
  std::vector<std::uint64_t> digests_;
  std::vector<std::optional<std::uint64_t>> sent_;
  std::int32_t turn_ = 0;
  PendingCall transfer_;
};

}  // namespace shoal::fsdp
