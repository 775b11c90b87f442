#include <ATen/core/Tensor.h>

#include <vector>

#include "fsdp/runtime/tensors.hpp"
#include "fsdp/unit/region.hpp"
#include "fsdp/unit/unit_state.hpp"
#include "fsdp/weights/weights.hpp"

namespace shoal::fsdp {
namespace {

class ResidentWeights final : public Weights {
 public:
  explicit ResidentWeights(UnitState& unit) : unit_(unit) {
    const ShardStore& store = unit.store;
    for (std::size_t segment = 0; segment < store.layout().segments.size(); ++segment) {
      const c10::ScalarType dtype = store.compute_dtype(segment);
      const bool in_place =
          !store.has_values() || (dtype == store.dtype(segment) && !store.layout().segments[segment].interleaved);
      holds_copy_ |= !in_place;
      segments_.push_back(in_place ? store.memory(segment) : store.allocate_whole(segment, dtype));
    }
  }

  bool resident() const override { return true; }

  bool holds_copy() const override { return holds_copy_; }

  // Version counters miss fused optimizers and writes through .data, so the copy is cast every time.
  void renew() override {
    const ShardStore& store = unit_.store;
    for (std::size_t index = 0; index < store.layout().pieces.size(); ++index) {
      const Piece& piece = store.layout().pieces[index];
      if (segments_[piece.segment].is_same(store.memory(piece.segment))) continue;
      if (store.layout().is_interleaved(index)) {
        const at::Tensor whole = elements(segments_[piece.segment], piece.whole_offset, piece.numel);
        place_shard(store.layout(), index, unit_.mesh.shard_rank(), store.block(index), whole);
        continue;
      }
      const std::int64_t first = piece.whole_offset + unit_.mesh.shard_rank() * piece.block;
      elements(segments_[piece.segment], first, piece.block).copy_(store.block(index));
    }
  }

  void prefetch() override {}

  void make_present() override {
    if (presence_ == Presence::Present) return;
    unit_.attach_weights(segments_);
    presence_ = Presence::Present;
  }

  void release(bool /*backward_follows*/) override {
    if (presence_ == Presence::Absent) return;
    unit_.withdraw_weights();
    presence_ = Presence::Absent;
  }

 private:
  UnitState& unit_;
  std::vector<at::Tensor> segments_;
  bool holds_copy_ = false;
};

}  // namespace

std::unique_ptr<Weights> make_resident_weights(UnitState& unit) { return std::make_unique<ResidentWeights>(unit); }

}  // namespace shoal::fsdp
