#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "fsdp/weights/weights.hpp"

namespace shoal::fsdp {

/// The shards' own memory, or a copy of it in the compute dtype.
class ResidentWeights : public Weights {
 public:
  /// With Sharing::Host, a collective.
  explicit ResidentWeights(UnitState& unit);

  bool resident() const override { return true; }
  bool holds_copy() const override { return holds_copy_; }
  void renew() override;
  void prefetch() override {}
  void make_present() override;
  void release(bool backward_follows) override;

 protected:
  /// All ranks' blocks of a piece in the compute dtype, and this rank's unless the piece is interleaved.
  at::Tensor blocks_of(std::size_t piece) const;
  at::Tensor own_block_of(std::size_t piece) const;

  UnitState& unit_;

 private:
  std::vector<at::Tensor> segments_;
  bool holds_copy_ = false;
};

}  // namespace shoal::fsdp
