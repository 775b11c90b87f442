#include "fsdp/weights/resident_weights.hpp"

#include "fsdp/runtime/tensors.hpp"
#include "fsdp/unit/interleaving.hpp"
#include "fsdp/unit/unit_state.hpp"

namespace shoal::fsdp {

ResidentWeights::ResidentWeights(UnitState& unit) : unit_(unit) {
  const ShardStore& store = unit.store;
  for (std::size_t segment = 0; segment < store.layout().segments.size(); ++segment) {
    const c10::ScalarType dtype = store.compute_dtype(segment);
    const bool in_place =
        !store.has_values() || (dtype == store.dtype(segment) && !store.layout().segments[segment].interleaved);
    holds_copy_ |= !in_place;
    segments_.push_back(in_place ? store.memory(segment) : store.allocate_whole(segment, dtype));
  }
}

at::Tensor ResidentWeights::blocks_of(std::size_t piece) const {
  const Layout& layout = unit_.store.layout();
  const Piece& place = layout.pieces[piece];
  return elements(segments_[place.segment], place.whole_offset, place.block * layout.ranks);
}

at::Tensor ResidentWeights::own_block_of(std::size_t piece) const {
  const Piece& place = unit_.store.layout().pieces[piece];
  return elements(segments_[place.segment], place.whole_offset + unit_.mesh.shard_rank() * place.block, place.block);
}

// Version counters miss fused optimizers and writes through .data, so the copy is cast every time.
void ResidentWeights::renew() {
  const ShardStore& store = unit_.store;
  for (std::size_t piece = 0; piece < store.layout().pieces.size(); ++piece) {
    const std::size_t segment = store.layout().pieces[piece].segment;
    if (segments_[segment].is_same(store.memory(segment))) continue;
    if (store.layout().is_interleaved(piece)) {
      place_shard(store.layout(), piece, unit_.mesh.shard_rank(), store.block(piece), blocks_of(piece));
    } else {
      own_block_of(piece).copy_(store.block(piece));
    }
  }
}

void ResidentWeights::make_present() {
  if (presence_ == Presence::Present) return;
  unit_.attach_weights(segments_);
  presence_ = Presence::Present;
}

void ResidentWeights::release(bool /*backward_follows*/) {
  if (presence_ != Presence::Present) return;
  unit_.withdraw_weights();
  presence_ = Presence::Absent;
}

}  // namespace shoal::fsdp
