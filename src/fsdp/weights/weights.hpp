#pragma once

#include <cstdint>
#include <memory>

namespace shoal::fsdp {

struct Context;
struct UnitState;

enum class Presence : std::uint8_t { Absent, Arriving, Present };

/// How a unit's whole parameters get their data.
class Weights {
 public:
  virtual ~Weights() = default;

  /// Resident weights have memory of their own, so they stay until a pass ends. Others are gathered.
  virtual bool resident() const = 0;
  Presence presence() const { return presence_; }

  /// Whether anything is kept that was made from the shards, and does not follow them.
  virtual bool holds_copy() const = 0;

  /// The shards may have changed since the last call. Comes before the barrier that opens a forward pass.
  virtual void renew() = 0;
  /// Starts what make_present will need.
  virtual void prefetch() = 0;
  virtual void make_present() = 0;
  /// With `backward_follows`, the weights will be wanted again before the shards change.
  virtual void release(bool backward_follows) = 0;

 protected:
  Presence presence_ = Presence::Absent;
};

std::unique_ptr<Weights> make_gathered_weights(UnitState& unit, Context& context);

}  // namespace shoal::fsdp
